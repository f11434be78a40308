"""`fit`: validate the options, run the estimator, and warn about an unreliable result."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from fastirl.api.result import Fit
from fastirl.base.behavior import check_model
from fastirl.base.fitted_basis import fit_basis
from fastirl.base.latent_types import LatentTypes
from fastirl.base.model import Model
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Demonstrations, validate_model_demonstrations
from fastirl.estimation.checkpoint import Checkpoint
from fastirl.estimation.estimate import estimate_parameters
from fastirl.estimation.estimators import ESTIMATORS
from fastirl.estimation.identification import DEGENERATE_STATUSES
from fastirl.estimation.problem import Problem, StartOptions, add_parameter_options
from fastirl.inference.basis_error import add_basis_error
from fastirl.inference.fit_state import COVARIANCE_TYPES, CovarianceOptions
from fastirl.inference.refinement import estimate_with_refinement
from fastirl.inference.transition_check import check_transitions
from fastirl.losses.executors import Executor
from fastirl.utils.arrays import Floats, validate_integer, validate_number, validate_option
from fastirl.utils.exceptions import FitWarning, InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.progress import track_progress
from fastirl.utils.typing import FilePath, Label
lazy from fastirl.analysis.summary import format_status_note
lazy from fastirl.data.people import People
lazy from fastirl.estimation.type_order import sort_types

MAX_START_COUNT = 100_000


def fit[L: Label](
    model: Model,
    demonstrations: Demonstrations | Sequence[Demonstrations] | Mapping[L, Demonstrations],
    *,
    method: str = "mle",
    radius: float | None = None,
    penalty: float = 0.0,
    fixed: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    estimate_discount: bool = False,
    errors: str = "robust",
    draws: int = 500,
    starts: int | None = None,
    seed: int = 0,
    executor: object = None,
    checkpoint: FilePath | None = None,
    progress: bool | None = None,
) -> Fit:
    """Estimate the coefficients of the reward from demonstrations.

    Parameters
    ----------
    model : Model
        The dynamics and d features, such as a `Tabular`.
    demonstrations : Demonstrations
        The observed episodes. For a `Pooled` model, also a list or dict with one set per model.
    method : "mle" or "minmax"
        Maximize the likelihood of the actions, or minimize the paper's convex Min-Max loss.
        Under stochastic transitions, Min-Max needs more data for the same accuracy.
    radius : float, optional
        Constrain |theta| to at most this value.
    penalty : float
        Add `penalty / 2 * |theta|^2` to the mean loss per episode.
    fixed : dict from name to number, optional
        Hold these coefficients at these values.
    bounds : dict from name to (lower, upper), optional
        Constrain these coefficients. None means no bound on that side.
    estimate_discount : bool
        Add "discount" to theta, starting from the model's value. Needs `method="mle"`.
    errors : "robust", "sandwich", "hessian", "bhhh" or "bootstrap"
        The covariance estimator, which runs on first use. The default is valid under
        misspecification. "hessian" and "bhhh" require `method="mle"`.
    draws : int
        The number of bootstrap resamples.
    starts : int, optional
        For a `Mixture`, the number of starting points. By default it grows with the numbers of
        types and of coefficients that vary.
    seed : int
        The seed of the resamples and of the starting points.
    executor : dask.distributed.Client, optional
        Distribute pooled models, a network's destinations, a mixture's starts and bootstrap draws
        over its workers.
    checkpoint : path, optional
        Save the last iterate to this file. If the file exists, resume from it.
    progress : bool, optional
        Whether to show a progress bar. By default, only for long runs on a terminal.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If the input is invalid, or impossible under the model.
    FitError
        If the solver does not converge.

    Notes
    -----
    A bound on an unidentified coefficient is rejected. With `estimate_discount`, `fixed` and
    `bounds` accept "discount", and the models of a pool share it. Its range is 0 to 1, but begins
    at 0.001 if a feature has no effect at 0, and ends at 0.9999 if values are infinite or a feature
    has no effect at 1. An estimate at an end has the status "boundary". `fit.model.solve` then
    takes the coefficients of `fit.reward_fit`, and neither the certificate nor a plan for an excess
    KL is available.

    With many features, the solver forms no (d, d) matrix, unless there are `bounds`, many
    unidentified directions, or nearly collinear or extreme features.

    Examples
    --------
    >>> import fastirl
    >>> model = fastirl.Tabular([[0, 0]], {"first": [[1, 0]]}, horizon=1)
    >>> choices = fastirl.Demonstrations([[0], [0]], [[0], [1]], weights=[30, 10])
    >>> fastirl.fit(model, choices).theta.round(4).to_dict()
    {'first': 1.0986}
    """
    check_model(model)
    data = validate_model_demonstrations(model, demonstrations)
    model, workers = fit_basis(model, data), Executor.from_client(executor)
    model = model.with_data_defaults(data, partial(_estimate_theta, workers, progress))
    if types := model.get_capability(LatentTypes):
        data = validate_model_demonstrations(model, data)  # adds the covariates of the shares
    problem = Problem(
        model,
        data,
        validate_option(method, "method", tuple(ESTIMATORS)),
        None if radius is None else validate_number(radius, "radius", minimum=0, exclusive=True),
        validate_number(penalty, "penalty", minimum=0),
        workers,
    )
    problem = add_parameter_options(problem, fixed, bounds, estimate_discount)
    options = CovarianceOptions(
        validate_option(errors, "errors", COVARIANCE_TYPES),
        validate_integer(draws, "draws", minimum=2),
        validate_integer(seed, "seed", minimum=0),
        progress,
    )
    problem = _add_start_options(problem, starts, options.seed)
    _check_covariance_type(problem, options)
    checkpoint_file = None if checkpoint is None else _create_checkpoint(checkpoint, problem)
    with track_progress(progress, "Fitting", "step") as on_step:
        estimate, approximation = estimate_with_refinement(problem, on_step, checkpoint_file)
    if types and (approximation or estimate.correction):
        estimate = sort_types(estimate)
    approximation = check_transitions(estimate, approximation)
    approximation = add_basis_error(estimate, approximation)
    result = Fit(estimate, options, approximation)
    if approximation and (not approximation.is_converged or approximation.warning):
        message = f"{approximation.warning} {approximation.description}".strip()
        warnings.warn(message, FitWarning, stacklevel=2)
    if result.status in ("unbounded", *DEGENERATE_STATUSES):
        warnings.warn(format_status_note(result), FitWarning, stacklevel=2)
    return result


def _estimate_theta(
    executor: Executor, progress: bool | None, model: Model, episodes: Episodes
) -> Floats:
    """Return the maximum likelihood estimate, on which a default of another model depends."""
    problem = Problem(model, cast(Demonstrations, episodes), "mle", executor=executor)
    with track_progress(progress, "Fitting the base model", "step") as on_step:
        return estimate_parameters(problem, on_step=on_step).theta


def _add_start_options(problem: Problem, starts: object, seed: int) -> Problem:
    """Validate the options of a mixture's search, and that there are enough people for it."""
    if (types := problem.model.get_capability(LatentTypes)) is None:
        if starts is not None:
            raise InputError("`starts` applies only to a Mixture. Leave it out.")
        return problem
    data, type_count = problem.demonstrations, len(types.pool.models)
    if type_count > (person_count := People.from_episodes(data).count):
        noun = data.episode_noun if data.clusters is None else "cluster"
        raise InputError(
            f"The mixture has {type_count} types, but the demonstrations have only "
            f"{format_count(person_count, noun)}, and each {noun} has one type. Use fewer types, "
            "or add people."
        )
    count = None if starts is None else validate_integer(starts, "starts", minimum=1)
    if (count or 0) > MAX_START_COUNT:
        raise InputError(f"starts is {count:,}. Give at most {MAX_START_COUNT:,}.")
    return replace(problem, start_options=StartOptions(count, seed))


def _check_covariance_type(problem: Problem, options: CovarianceOptions) -> None:
    """Raise `InputError` if the covariance estimator does not apply to the problem."""
    if options.is_model_based and not problem.estimator.is_likelihood:
        raise InputError(
            f"errors={options.covariance_type!r} is valid only for a likelihood, and would be too "
            "small for Min-Max. Use 'robust', 'sandwich' or 'bootstrap', or method='mle'."
        )
    if options.covariance_type == "bootstrap" and problem.demonstrations.is_out_of_core:
        raise InputError(
            "errors='bootstrap' would read all demonstrations from disk for each draw. Use "
            "errors='robust'."
        )


def _create_checkpoint(path: FilePath, problem: Problem) -> Checkpoint:
    """Return a checkpoint that accepts only a file written for the same problem."""
    settings = {
        "method": problem.method,
        "radius": problem.radius,
        "penalty": problem.penalty,
        "features": list(problem.model.names),
        "model": problem.model.format_description(),
    }
    if constraints := {**problem.constraints.fixed, **problem.constraints.bounds}:
        settings["constraints"] = repr(constraints)
    return Checkpoint(path, settings)
