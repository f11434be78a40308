"""The top-level keys of a saved fit, which docs/saving.md documents.

Every key is a literal here and belongs to the file format, so it does not follow Python names.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from fastirl.base.loss import Method
from fastirl.base.model import Model
from fastirl.demonstrations import Demonstrations
from fastirl.estimation.attenuation import AttenuationCorrection
from fastirl.estimation.estimate import Estimate, EstimateRecord
from fastirl.estimation.identification import Status
from fastirl.estimation.problem import Problem, StartOptions, add_parameter_options
from fastirl.inference.covariance import CovarianceEstimate
from fastirl.inference.discount_error import DiscountError
from fastirl.inference.fit_state import COVARIANCE_TYPES, CovarianceOptions, FitState
from fastirl.inference.identification import Identification
from fastirl.inference.refinement import ApproximationAssessment
from fastirl.optimize.newton import Termination
from fastirl.serialization.archive import write_archive
from fastirl.serialization.codec import Encoder
from fastirl.utils.arrays import (
    Array,
    Floats,
    validate_integer,
    validate_number,
    validate_numeric,
    validate_option,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import FilePath
lazy from fastirl.estimation.type_search import LocalOptimum

_TERMINATION_BY_ENDING = frozendict(
    settled=Termination.CONVERGED,
    falling=Termination.UNBOUNDED_BELOW,
    edge=Termination.DOMAIN_BOUNDARY,
)
_ENDING_BY_TERMINATION = frozendict(
    {termination: ending for ending, termination in _TERMINATION_BY_ENDING.items()}
)


def write_fit(fit: FitState, path: FilePath) -> None:
    """Write the model, the demonstrations and the results of `fit`, in the user's units."""
    if not isinstance(fit.model, Serializable):
        raise InputError(
            f"A {type(fit.model).__name__} model cannot be saved. Store `fit.theta` and `fit.cov` "
            "separately."
        )
    problem, options = fit.estimate.problem, fit.covariance_options
    record = fit.estimate.to_record()
    contents: dict[str, object] = {
        "model": problem.model,
        "demonstrations": problem.demonstrations,
        "options": {
            "method": problem.method,
            "radius": problem.radius,
            "penalty": problem.penalty,
            "errors": options.covariance_type,
            "draws": options.draw_count,
            "seed": options.seed,
        },
        "estimate": {
            "names": list(problem.names),
            "theta": record.theta.tolist(),
            "status": fit.status,
            "log_likelihood": fit.log_likelihood,
            "ending": _ENDING_BY_TERMINATION[record.termination],
            "multiplier": record.multiplier,
            "flat": record.zero_curvature_directions,
            "losses": list(record.objective_values),
        },
        "undetermined": {
            "inert": fit.identification.structural_null_space,
            "unseen": fit.identification.sample_null_space,
            "runaway": fit.identification.divergent_directions,
        },
        "errors": _encode_covariance(fit.uncertainty),
    }
    if fit.sampling_uncertainty is not fit.uncertainty:
        contents["sampling_errors"] = _encode_covariance(fit.sampling_uncertainty)
    if not np.isnan(fit.default_profiles).all():
        contents["profile_intervals"] = fit.default_profiles
    if correction := record.correction:
        contents["attenuation_correction"] = {
            "uncorrected_theta": correction.uncorrected_theta.tolist(),
            "uncorrected_value": correction.uncorrected_value,
            "objective_value": correction.objective_value,
            "hessian": correction.hessian,
            "error_transform": correction.error_transform,
            "residual_biases": correction.residual_biases,
            "weak_directions": correction.weak_directions,
            "variance_terms": correction.variance_terms,
        }
    if fit.approximation:
        contents["approximation"] = {
            "shifts": fit.approximation.error_factor,
            "settled": fit.approximation.is_converged,
            "account": fit.approximation.description,
            "remark": fit.approximation.warning,
        }
    if discount_error := fit.discount_error:
        contents["discount_error"] = {
            "standard_error": discount_error.standard_error,
            "theta_deviation": discount_error.theta_deviation,
        }
    if optima := fit.estimate.local_optima:
        contents["type_search"] = {
            "starts": problem.start_options.count,
            "optima": [
                [optimum.theta.tolist(), -optimum.loss, optimum.status, optimum.start_count]
                for optimum in optima
            ],
        }
    if problem.estimates_discount or problem.substitution or problem.has_bounds:
        constraints = problem.constraints
        contents["parameters"] = {
            "estimate_discount": problem.estimates_discount,
            "fixed": [
                [name, constraints.fixed[name]]
                for name in problem.names
                if name in constraints.fixed
            ],
            "bounds": [
                [name, *constraints.bounds[name]]
                for name in problem.names
                if name in constraints.bounds
            ],
        }
    _write_contents(contents, path)


def restore_fit[Result: FitState](
    contents: Mapping[str, Any], fit_class: type[Result]
) -> tuple[Result, float]:
    """Validate the decoded contents of a file that `write_fit` wrote, and build the fit.

    Returns
    -------
    fit : fit_class
        It has the saved results, which depend on neither this machine nor this release.
    log_likelihood : float
        Recomputed from the saved model and demonstrations, in nats.
    """
    options = contents["options"]
    radius = options["radius"]
    problem = Problem(
        contents["model"],
        contents["demonstrations"],
        validate_option(options["method"], "method", get_args(Method)),
        None if radius is None else validate_number(radius, "radius", minimum=0, exclusive=True),
        validate_number(options["penalty"], "penalty", minimum=0),
    )
    if fields := contents.get("parameters"):
        bounds = {name: (lower, upper) for name, lower, upper in fields["bounds"]}
        problem = add_parameter_options(
            problem, dict(fields["fixed"]), bounds, fields["estimate_discount"]
        )
    covariance_options = CovarianceOptions(
        validate_option(options["errors"], "errors", COVARIANCE_TYPES),
        validate_integer(options["draws"], "draws", minimum=2),
        validate_integer(options["seed"], "seed", minimum=0),
    )
    search = contents.get("type_search", {"starts": None, "optima": []})
    starts = search["starts"] and validate_integer(search["starts"], "starts", minimum=1)
    problem = replace(problem, start_options=StartOptions(starts, covariance_options.seed))
    estimate = _decode_estimate(contents, problem)
    if optima := tuple(_decode_optimum(row, len(problem.names)) for row in search["optima"]):
        estimate = replace(estimate, local_optima=optima)
    fit = fit_class(estimate, covariance_options)
    recomputed_log_likelihood = fit.log_likelihood
    fit.log_likelihood = float(contents["estimate"]["log_likelihood"])

    names = problem.names
    directions = (
        _validate_array(contents["undetermined"][key], key, len(names), -1)
        for key in ("inert", "unseen", "runaway")
    )
    fit.identification = Identification(names, *directions)
    if approximation := contents.get("approximation"):
        fit.approximation = _decode_approximation(approximation, len(names))
    fit.uncertainty = fit.sampling_uncertainty = _decode_covariance(contents["errors"], len(names))
    if "sampling_errors" in contents:
        fit.sampling_uncertainty = _decode_covariance(contents["sampling_errors"], len(names))
    if fields := contents.get("discount_error"):
        error = validate_number(fields["standard_error"], "standard_error", minimum=0)
        deviation = _validate_array(fields["theta_deviation"], "theta_deviation", len(names))
        fit.discount_error = DiscountError(error, deviation / error) if error else None
    profiles = contents.get("profile_intervals", np.full((len(names), 3), np.nan))
    fit.default_profiles = _validate_array(profiles, "profile_intervals", len(names), 3)
    return fit, recomputed_log_likelihood


class NeuralFitRecord(NamedTuple):
    """The saved part of a `NeuralFit`."""

    model: Model
    demonstrations: Demonstrations
    network: Callable[..., object]
    """The user's PyTorch module. It is not saved: `load` takes it again."""
    weights: Mapping[str, Array]
    """The state dict of the reward network."""
    method: str
    status: str
    losses: Floats
    """(steps, 2): the training loss and the held-out log-likelihood, per decision."""
    best_step: int
    log_likelihood: float


def write_neural_fit(record: NeuralFitRecord, path: FilePath) -> None:
    """Write a neural fit to `path`."""
    contents = {
        "model": record.model,
        "demonstrations": record.demonstrations,
        "network": record.network,
        "weights": record.weights,
        "training": {
            "method": record.method,
            "status": record.status,
            "losses": record.losses,
            "best_step": record.best_step,
            "log_likelihood": record.log_likelihood,
        },
    }
    _write_contents(contents, path)


def is_neural_fit(contents: Mapping[str, object]) -> bool:
    """Return whether `write_neural_fit` wrote these contents."""
    return "weights" in contents


def decode_neural_fit(contents: Mapping[str, Any]) -> NeuralFitRecord:
    """Validate the decoded contents of a file that `write_neural_fit` wrote."""
    training = contents["training"]
    return NeuralFitRecord(
        model=contents["model"],
        demonstrations=contents["demonstrations"],
        network=contents["network"],
        weights=contents["weights"],
        method=str(training["method"]),
        status=str(training["status"]),
        losses=validate_numeric(training["losses"], "losses").reshape(-1, 2),
        best_step=validate_integer(training["best_step"], "best_step", minimum=0),
        log_likelihood=float(training["log_likelihood"]),
    )


def get_function_names(document: Mapping[str, Any]) -> list[str]:
    """Return the names of the user's functions that are needed to decode `document`."""
    return [str(name) for name in document["functions"]]


def _write_contents(contents: Mapping[str, object], path: FilePath) -> None:
    encoder = Encoder()
    encoded = encoder.encode_fields(contents)
    write_archive(path, {"functions": list(encoder.functions), **encoded}, encoder.arrays)


def _decode_estimate(contents: Mapping[str, Any], problem: Problem) -> Estimate:
    fields, names = contents["estimate"], problem.names
    correction = contents.get("attenuation_correction")
    if tuple(fields["names"]) != names:
        raise InputError("The coefficients are not those of the model.")
    record = EstimateRecord(
        _validate_array(fields["theta"], "theta", len(names)),
        validate_option(fields["status"], "status", get_args(Status)),
        _TERMINATION_BY_ENDING[fields["ending"]],
        _validate_array(fields["flat"], "flat", len(names), -1),
        validate_number(fields["multiplier"], "multiplier", minimum=0),
        tuple(map(float, fields["losses"])),
        None if correction is None else _decode_correction(correction, len(names)),
    )
    if record.status == "boundary" and problem.radius is None:
        if not problem.has_bounds:
            raise InputError('The status is "boundary", but the fit has no radius or bounds.')
        if not np.size(contents["undetermined"]["runaway"]):  # the solver converged, at a bound
            record = replace(record, status="converged")
    return Estimate.from_record(problem, record)


def _decode_optimum(row: Sequence[object], parameter_count: int) -> LocalOptimum:
    theta, log_likelihood, status, start_count = row
    return LocalOptimum(
        _validate_array(theta, "optima", parameter_count),
        -validate_number(log_likelihood, "optima", minimum=-np.inf),
        validate_option(status, "status", get_args(Status)),
        validate_integer(start_count, "optima", minimum=0),
    )


def _decode_correction(fields: Mapping[str, object], parameter_count: int) -> AttenuationCorrection:
    def read_array(key: str, *shape: int) -> Floats:
        return _validate_array(fields[key], key, *shape)

    return AttenuationCorrection(
        read_array("uncorrected_theta", parameter_count),
        float(read_array("uncorrected_value")),
        float(read_array("objective_value")),
        read_array("hessian", parameter_count, parameter_count),
        read_array("error_transform", parameter_count, parameter_count),
        read_array("residual_biases", parameter_count, -1),
        read_array("weak_directions", parameter_count, -1),
        read_array("variance_terms", parameter_count, 2),
    )


def _encode_covariance(estimate: CovarianceEstimate) -> dict[str, object]:
    return {
        "covariance": estimate.covariance,
        "freedom": estimate.degrees_of_freedom,
        "description": estimate.description,
        "unknown": estimate.unavailable_directions,
    }


def _decode_covariance(fields: Mapping[str, Any], parameter_count: int) -> CovarianceEstimate:
    degrees_of_freedom, directions = fields["freedom"], fields["unknown"]
    if degrees_of_freedom != np.inf:
        degrees_of_freedom = validate_number(degrees_of_freedom, "freedom", minimum=0)
    return CovarianceEstimate(
        _validate_array(fields["covariance"], "covariance", parameter_count, parameter_count),
        degrees_of_freedom,
        str(fields["description"]),
        None if directions is None else _validate_array(directions, "unknown", parameter_count, -1),
    )


def _decode_approximation(
    fields: Mapping[str, object], parameter_count: int
) -> ApproximationAssessment:
    shifts = fields["shifts"]
    return ApproximationAssessment(
        None if shifts is None else _validate_array(shifts, "shifts", parameter_count, -1),
        bool(fields["settled"]),
        str(fields["account"]),
        str(fields["remark"]),
    )


def _validate_array(values: object, name: str, *shape: int) -> Floats:
    """Return `values` as floats of this `shape`, in which -1 matches any length."""
    array = validate_numeric(values, name).astype(float)
    if array.ndim != len(shape) or array.shape != array.reshape(shape).shape:
        raise InputError(f"{name} has shape {array.shape}.")
    return array
