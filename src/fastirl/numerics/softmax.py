"""The log-softmax along the first axis, which NumPy reduces faster than a short last one."""

import numpy as np

from fastirl.utils.arrays import Floats


def compute_log_softmax(values: Floats) -> Floats:
    """Return the log-probabilities, (A, n), of the action `values`."""
    values = values - values.max(axis=0)
    values -= np.log(np.exp(values).sum(axis=0))
    return values
