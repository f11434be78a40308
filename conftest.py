"""Exclude modules with a missing optional dependency from doctest collection."""

from importlib.util import find_spec

# PyTorch is too large for the `test` extra.
collect_ignore = [] if find_spec("torch") else ["src/fastirl/neural.py", "src/fastirl/api/neural"]
