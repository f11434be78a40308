"""Models and policies on the five-state corridor of `small_models`."""

import numpy as np
from small_models import make_corridor_arrays

import fastirl

UNIFORM_START = np.full(5, 0.2)
MISSPECIFIED_POLICY = np.column_stack([[0.6, 0.4, 0.65, 0.7, 0.2], [0.4, 0.6, 0.35, 0.3, 0.8]])
"""A stationary (5, 2) policy that is not soft-optimal for any theta."""


def make_corridor_model(**options):
    """Return the corridor model, by default with `horizon=6` and a uniform start distribution."""
    defaults = {"horizon": 6, "start": UNIFORM_START}
    return fastirl.Tabular(*make_corridor_arrays(), **defaults | options)
