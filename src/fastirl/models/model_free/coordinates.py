"""The choice of coordinates: the state's columns, and directions that mix many of them.

Products of few coordinates cannot represent a function of a direction that is spread over many
columns. Such directions span the gradients of the features. Inverse regression finds any others:
the combinations that are most correlated with functions of the features, now and one step later.
"""

import numpy as np

from fastirl.models.model_free.basis import Coordinates
from fastirl.models.model_free.sample import Sample
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.utils.arrays import Floats, Ints

# Products of this many columns are affordable, so a direction within them is not needed.
_MAX_SPARSE_COLUMNS = 4
_MIN_SQUARED_CORRELATION = 0.5
# A bound on how much serial dependence inflates the sampling error of a direction.
_DEPENDENCE_FACTOR = 40
_MAX_DIRECTION_COUNT = 6
_MAX_FEATURE_COUNT = 8
_MAX_STATE_COUNT = 20_000
_GRADIENT_STATE_COUNT, _GRADIENT_STEP = 50, 1e-4
_TOLERANCE = 1e-10


def select_coordinates(
    spec: ModelFreeSpec, sample: Sample, inputs: Floats, leaves: Floats, given_count: int
) -> tuple[Coordinates, Ints]:
    """Return the coordinates, and the indices of the leaves that come from the user's basis.

    `inputs` is (S, m). `leaves`, (*, S), has `given_count` rows of that basis, then the features.
    """
    means = inputs.mean(axis=0)
    centered = inputs - means
    covariance = centered.T @ centered / len(inputs)
    scales = np.sqrt(covariance.diagonal())
    is_varying = scales > 1e-12 * np.abs(means)
    projection = np.eye(len(means))[is_varying] / scales[is_varying, None]
    leaf_means, leaf_scales = leaves.mean(axis=1), leaves.std(axis=1)
    (indices,) = np.nonzero(leaf_scales > 1e-12 * np.abs(leaf_means))
    scaled = (leaves[indices] - leaf_means[indices, None]) / leaf_scales[indices, None]
    is_distinct = ~np.tril(np.abs(scaled @ scaled.T) > (1 - _TOLERANCE) * len(inputs), -1).any(1)
    indices, scaled = indices[is_distinct], scaled[is_distinct]

    state_count = int(is_varying[: sample.states.shape[1]].sum())
    columns = projection[:state_count]
    if state_count > _MAX_SPARSE_COLUMNS and (indices >= given_count).any():
        directions = _find_directions(sample, columns, centered, scaled[indices >= given_count])
        exact = _find_gradient_directions(spec, sample, columns, covariance)
        directions = np.vstack([exact, _remove_components(directions, exact, covariance, 0.5)])
        if len(exact) and len(directions) > len(exact):
            directions = _whiten_covariance(directions @ covariance @ directions.T) @ directions
        # The columns stay available, without their components along the directions.
        columns = _remove_components(columns, directions, covariance, 1e-6)
        projection = np.vstack([directions, columns, projection[state_count:]])
    values = projection @ centered.T
    # A feature that equals a coordinate adds nothing, and could not be raised to a power.
    correlations = np.abs(scaled @ values.T).max(axis=1, initial=0.0) / len(inputs)
    indices = indices[(indices < given_count) | (correlations < 1 - _TOLERANCE)]
    ranges = np.column_stack([values.min(axis=1), values.max(axis=1)])
    coordinates = Coordinates(
        means, projection, ranges, indices, leaf_means[indices], leaf_scales[indices]
    )
    return coordinates, len(projection) + np.flatnonzero(indices < given_count)


def _remove_components(
    rows: Floats, directions: Floats, covariance: Floats, min_variance: float
) -> Floats:
    """Return the standardized residuals of `rows` on uncorrelated `directions`, unless small."""
    rows = rows - rows @ covariance @ directions.T @ directions
    variances = np.einsum("jm,jm->j", rows @ covariance, rows)
    return rows[variances > min_variance] / np.sqrt(variances[variances > min_variance, None])


def _find_gradient_directions(
    spec: ModelFreeSpec, sample: Sample, columns: Floats, covariance: Floats
) -> Floats:
    """Return uncorrelated directions, (k, m), that span the features' gradients, if k is small."""
    states = sample.states[:: len(sample.states) // _GRADIENT_STATE_COUNT + 1]
    scaled = columns[:, : states.shape[1]]
    steps = _GRADIENT_STEP * scaled / np.square(scaled).sum(axis=1, keepdims=True)
    probes = states + np.stack([steps, -steps])[:, :, None]
    try:
        with np.errstate(all="ignore"):
            values = spec.compute_features(probes.reshape(-1, states.shape[1]))
    except Exception:  # the user's function need only be defined at the observed states
        return columns[:0]
    values = values.reshape(len(values), -1, *probes.shape[:3])
    gradients = (
        (values[:, :, 0] - values[:, :, 1]).swapaxes(2, 3).reshape(len(values), -1, len(steps))
    )
    grams = gradients.mT @ gradients
    traces = np.trace(grams, axis1=1, axis2=2)
    gram = np.sum(grams[traces > 0] / traces[traces > 0, None, None], axis=0)
    variances, axes = np.linalg.eigh(gram)
    count, column_count = (variances > 1e-6).sum(), (gram.diagonal() > 1e-6).sum()
    if not 0 < count <= _MAX_DIRECTION_COUNT or column_count < count + _MAX_SPARSE_COLUMNS:
        return columns[:0]
    directions = axes[:, -count:].T @ columns
    return _whiten_covariance(directions @ covariance @ directions.T) @ directions


def _find_directions(sample: Sample, columns: Floats, centered: Floats, features: Floats) -> Floats:
    """Return uncorrelated directions, (k, m), of variance 1; none if a few columns span them.

    `columns`, (J, m), standardizes the `centered` inputs. `features` is (L, S), standardized.
    """
    (rows,) = np.nonzero(sample.discounts)
    rows = rows[:: len(rows) // _MAX_STATE_COUNT + 1]
    features = features[:_MAX_FEATURE_COUNT]
    first, second = np.triu_indices(len(features))
    present, later = features[:, rows], features[:, sample.next_indices[rows]]
    bounded = np.tanh(present)
    targets = np.vstack([present, later, bounded, bounded**3, bounded[first] * bounded[second]])
    if len(rows) < 10 * (len(targets) + len(columns)):
        return columns[:0]
    states = columns @ centered[rows].T
    whitening = _compute_whitening(states)
    whitened_targets = _compute_whitening(targets) @ targets
    axes, correlations, _ = np.linalg.svd(whitening @ states @ whitened_targets.T / len(rows))
    count = min(int((correlations**2 > _MIN_SQUARED_CORRELATION).sum()), _MAX_DIRECTION_COUNT)
    directions = axes[:, :count].T @ whitening
    largest = np.argsort(-np.square(directions).sum(axis=0))[: max(_MAX_SPARSE_COLUMNS, count)]
    sparse = _compute_whitening(states[largest]) @ states[largest]
    explained = np.square(directions @ states @ sparse.T / len(rows)).sum(axis=1)
    noise = (1 - correlations[:count] ** 2) * _DEPENDENCE_FACTOR * len(columns) / len(rows)
    return columns[:0] if (1 - explained < noise.clip(1e-3, 0.1)).all() else directions @ columns


def _compute_whitening(rows: Floats) -> Floats:
    """Center `rows`, (k, n), in place, and return W such that W @ rows has identity covariance."""
    rows -= rows.mean(axis=1, keepdims=True)
    return _whiten_covariance(rows @ rows.T / rows.shape[1])


def _whiten_covariance(covariance: Floats) -> Floats:
    """Return W such that W covariance W' is an identity matrix."""
    variances, axes = np.linalg.eigh(covariance)
    is_kept = variances > _TOLERANCE * variances[-1]
    return (axes[:, is_kept] / np.sqrt(variances[is_kept])).T
