"""The two types of episode weights.

A frequency weight counts independent copies of an episode. A sampling weight is relative: it is
divided by the mean weight once, on input, so that no later result can depend on its scale.
"""

from typing import Literal

import numpy as np

from fastirl.utils.arrays import Floats, validate_option

type WeightType = Literal["frequency", "sampling"]

WEIGHT_COLUMNS: frozendict[WeightType, str] = frozendict(
    {"frequency": "frequency_weight", "sampling": "sampling_weight"}
)
"""The columns that are read by default, and that `to_table` writes."""


def validate_weight_type(weight_type: object) -> WeightType:
    """Return `weight_type` if it is "frequency" or "sampling"."""
    name = validate_option(weight_type, "weight_type", tuple(WEIGHT_COLUMNS))
    return "frequency" if name == "frequency" else "sampling"


def infer_weight_type(weights: Floats) -> WeightType:
    """Return "frequency" if all `weights`, (n,), are whole numbers, and "sampling" otherwise."""
    return "frequency" if (weights == np.floor(weights)).all() else "sampling"


def compute_mean_weight(weights: Floats) -> float:
    """Return the mean of the positive `weights`, (n,), without overflow."""
    largest = weights.max()
    return float(largest * (weights[weights > 0] / largest).mean())
