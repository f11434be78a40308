"""Operations on logit policies, (A, n), for n states and A actions."""

import numpy as np

from fastirl.models.model_free.sample import split_rows
from fastirl.utils.arrays import Floats

_CHUNK_ELEMENT_COUNT = 1 << 16


def center_over_actions(features: Floats, policy: Floats) -> Floats:
    """Return `features`, (d, A, n), less their means under `policy`."""
    return features - np.einsum("an,jan->jn", policy, features)[:, None]


def sum_covariances(features: Floats, policy: Floats, weights: Floats) -> Floats:
    """Return the weighted total, (d, d), of the covariance of `features` in each state."""
    total = np.zeros((len(features),) * 2)
    for rows in split_rows(
        slice(0, len(weights)), max(_CHUNK_ELEMENT_COUNT // features[..., 0].size, 256)
    ):
        deviations = center_over_actions(features[:, :, rows], policy[:, rows])
        deviations *= np.sqrt(policy[:, rows] * weights[rows])
        flat = deviations.reshape(len(features), -1)
        total += flat @ flat.T
    return total
