"""Seeded simulation experiments that test the paper's claims. `reproduce` runs them."""

from fastirl.experiments.runner import EXPERIMENTS, reproduce

__all__ = ["EXPERIMENTS", "reproduce"]
