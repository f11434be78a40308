"""A fitted first stage as plain data. The keys are part of the file format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastirl.base.fitted_basis import BasisErrors
from fastirl.models.model_free.adjustment import PolicyAdjustment
from fastirl.models.model_free.basis import Coordinates, Term
from fastirl.models.model_free.first_stage import FirstStageFit
from fastirl.models.model_free.values import ContinuationValues
from fastirl.utils.arrays import Floats, validate_integer, validate_numeric

# No sample supports a higher degree, and evaluating one takes memory in proportion to it.
_MAX_DEGREE = 1000


def encode_first_stage(stage: FirstStageFit) -> dict[str, object]:
    """Return the entry "first_stage" of a model's definition."""
    values, errors, coordinates = stage.values, stage.errors, stage.values.coordinates
    fields: dict[str, object] = {
        "means": coordinates.means,
        "projection": coordinates.projection,
        "ranges": coordinates.ranges,
        "leaf_indices": coordinates.leaf_indices,
        "leaf_means": coordinates.leaf_means,
        "leaf_scales": coordinates.leaf_scales,
        "terms": _encode_terms(values.terms),
        "coefficients": values.coefficients,
        "correction": values.correction,
        "survival_terms": _encode_terms(values.survival_terms),
        "digest": stage.digest,
        "weights": stage.weights,
        "lacks_constant": stage.lacks_constant,
        "theta": stage.theta,
        "transition_scores": stage.transition_scores,
        "transition_variance": errors.transition_variance,
        "basis_factor": errors.basis_factor,
        "noise_dominated": errors.is_noise_dominated,
        "fault": errors.fault,
    }
    if adjustment := values.adjustment:
        fields["adjustment"] = adjustment._asdict() | {"terms": _encode_terms(adjustment.terms)}
    return fields


def decode_first_stage(fields: Mapping[str, Any]) -> FirstStageFit:
    """Return the first stage from the result of `encode_first_stage`."""

    def read_floats(key: str) -> Floats:
        return validate_numeric(fields[key], key).astype(float)

    coordinates = Coordinates(
        read_floats("means"),
        read_floats("projection"),
        read_floats("ranges"),
        read_floats("leaf_indices").astype(np.int64),
        read_floats("leaf_means"),
        read_floats("leaf_scales"),
    )
    terms, adjustment = _decode_terms(fields["terms"]), None
    if saved := fields.get("adjustment"):
        adjustment = PolicyAdjustment(
            float(saved["scale"]),
            _decode_terms(saved["terms"]),
            validate_numeric(saved["coefficients"], "coefficients").astype(float),
            float(saved["log_likelihood_gain"]),
        )
    return FirstStageFit(
        ContinuationValues(
            coordinates,
            terms,
            read_floats("coefficients"),
            read_floats("correction"),
            adjustment,
            _decode_terms(fields["survival_terms"]),
        ),
        int(fields["digest"]),
        read_floats("weights"),
        bool(fields["lacks_constant"]),
        read_floats("theta"),
        read_floats("transition_scores"),
        BasisErrors(
            read_floats("transition_variance"),
            read_floats("basis_factor"),
            read_floats("noise_dominated") != 0,
            str(fields["fault"]),
        ),
    )


def _encode_terms(terms: list[Term]) -> list[list[list[int]]]:
    return [[list(factor) for factor in term] for term in terms]


def _decode_terms(terms: list[list[list[int]]]) -> list[Term]:
    return [
        tuple(
            (
                validate_integer(index, "A term's index", minimum=0),
                min(validate_integer(degree, "A term's degree", minimum=1), _MAX_DEGREE),
            )
            for index, degree in term
        )
        for term in terms
    ]
