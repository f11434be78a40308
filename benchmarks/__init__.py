"""Measure fastirl's speed and accuracy: `python -m benchmarks [suite ...]`.

A suite is a module in `benchmarks/suites`, named as on the command line. Its docstring is printed
as its heading and introduction, and its `run_suite()` yields `harness.MarkdownTable` objects.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
