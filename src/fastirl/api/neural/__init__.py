"""Rewards that are PyTorch networks. `fastirl.neural` exports the public names."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("Neural rewards need PyTorch. Install fastirl with its `torch` extra.")
