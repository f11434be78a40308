"""The contents of `Fit.summary`, and of the warning for an unbounded fit."""

from dataclasses import replace

import numpy as np

from fastirl.base.diagnostics import SummaryNotes
from fastirl.base.latent_types import LatentTypes
from fastirl.estimation.attenuation import MAX_CORRECTED_PARAMETERS
from fastirl.estimation.estimate import estimate_parameters
from fastirl.estimation.identification import DEGENERATE_STATUSES
from fastirl.inference.covariance import compute_robust_covariance
from fastirl.inference.fit_state import FitState, tabulate_combinations
from fastirl.inference.identification import Identification, format_selected_names
from fastirl.inference.intervals import compute_critical_value, compute_p_value
from fastirl.optimize.newton import Termination
from fastirl.report.summary import CoefficientRow, FitSummary, NoteTable, format_estimate
from fastirl.utils.exceptions import FitError, InputError
from fastirl.utils.formatting import format_count
lazy from fastirl.analysis.latent_types import build_type_notes, format_degeneracy_note

_MAX_COMBINATIONS = 10
_MAX_COMBINATION_TERMS = 4
_METHOD_TITLES = frozendict(mle="Maximum likelihood", minmax="Min-Max")
_STATUS_TITLES = frozendict(
    converged="Converged",
    boundary="Converged on the boundary |theta| = radius",
    unbounded="Unbounded: stopped",
    collapsed="Types collapsed: stopped",
    empty="Empty type: stopped",
)


def build_summary(fit: FitState) -> FitSummary:
    """Return the heading, the coefficient rows and the notes of a fit, as plain data."""
    identification, degrees_of_freedom = fit.identification, fit.uncertainty.degrees_of_freedom
    critical_value = compute_critical_value(0.95, degrees_of_freedom)
    constraints = fit.estimate.problem.constraints
    limiter = "a bound" if fit.estimate.problem.radius is None else "radius"

    def build_row(name: str, value: float, error: float, remark: str) -> CoefficientRow:
        p_value = compute_p_value(value, error, degrees_of_freedom)
        limits = constraints.bounds.get(name, (-np.inf, np.inf))
        lower, upper = np.clip(value + critical_value * error * np.array([-1, 1]), *limits)
        remark = "fixed" if name in constraints.fixed else remark if error == np.inf else ""
        return CoefficientRow(name, value, error, p_value, lower, upper, remark)

    remarks = np.select(
        [identification.divergent_directions.any(axis=1), ~identification.determined],
        [
            "no finite estimate" if fit.status == "unbounded" else f"limited by {limiter}",
            "not identified",
        ],
        "no error available",
    )
    weights = identification.combinations
    is_short = np.count_nonzero(weights, axis=1) <= _MAX_COMBINATION_TERMS
    combinations = tabulate_combinations(fit, weights[is_short][:_MAX_COMBINATIONS])
    omitted_count = len(weights) - len(combinations)
    notes = [
        f"`fit.combinations` has {omitted_count:,} more that the data determine."
        if omitted_count > 0
        else "",
        format_status_note(fit),
        _format_bounds_note(fit),
        *([] if fit.status in DEGENERATE_STATUSES else identification.format_notes()),
        *_build_test_notes(fit),
        *_build_step_constant_notes(fit.reward_fit),
        fit.model.tags.feature_note,
        *_format_model_notes(fit.reward_fit),
        _format_penalty_note(fit),
        _format_weights_note(fit),
        _format_approximation_note(fit),
        fit.model.tags.transition_note,
        _format_profile_note(fit),
        _format_attenuation_note(fit),
        _format_covariance_note(fit),
    ]
    wald_rows = map(build_row, fit.names, fit.theta, fit.se, remarks, strict=True)
    return FitSummary(
        heading=_format_heading(fit),
        coefficients=[
            row if np.isnan(lower) else replace(row, lower=lower, upper=upper, p_value=p_value)
            for row, (lower, upper, p_value) in zip(wald_rows, fit.default_profiles, strict=True)
        ],
        combinations=[
            build_row(name, value, error, "no error available")
            for name, value, error in combinations.itertuples()
        ],
        notes=[note for note in notes if note],
    )


def format_unbounded_note(fit: FitState) -> str:
    """Return why the loss of an unbounded fit has no minimizer, and the remedy."""
    termination, result = fit.estimate.termination, fit.estimate.solver_result
    tags = fit.model.tags
    if termination is Termination.UNBOUNDED_BELOW:
        # If the model has its own start, the observed first states are a source of noise too.
        noise_sources = "transitions or the first states" if tags.has_start else "transitions"
        start_remedy = ", omit `start`" if tags.has_start else ""
        return (
            "No finite estimate exists: the Min-Max loss is unbounded. Because of sampling noise "
            f"in the {noise_sources}, the observed feature totals exceed the expectation under any "
            "policy. These coefficients are meaningless. Use the likelihood, method='mle', which "
            f"that noise does not affect{start_remedy}, or set `radius`."
        )
    if termination is Termination.DOMAIN_BOUNDARY:
        return "No finite estimate exists: " + (
            tags.domain_boundary_message
            or "the loss decreases up to the boundary at which episodes would never end, as when "
            "no observed episode ends. Many rewards fit equally well. Add episodes that end, or "
            "set a horizon or a discount below 1."
        )
    # A matrix-free fit must not form the (d, d) matrices that its directions need.
    is_diverging = (
        result.is_diverging
        if result.is_matrix_free
        else fit.identification.divergent_directions.any(axis=1)
    )
    if fit.model.get_capability(LatentTypes):
        return (
            f"No finite estimate exists for {format_selected_names(fit.names, is_diverging)}: the "
            "likelihood keeps rising as these coefficients diverge, as when a type never or always "
            "takes some action, or some covariate excludes a type. The values shown are large "
            "enough to reproduce that. Let fewer coefficients vary, or use `fixed` or `bounds`."
        )
    return (
        f"No finite estimate exists for {format_selected_names(fit.names, is_diverging)}: "
        "the estimate is unbounded, because no observed choice contradicts extreme values. Either "
        "these features reward states that the episodes never visit, or some choices are "
        "perfectly separated. The values shown are where the solver stopped. Many rewards fit "
        "equally well, so this reward's ranking of states may be arbitrary; `penalty` selects a "
        "unique one."
    )


def _build_test_notes(fit: FitState) -> list[str | NoteTable]:
    """Return the tests of a fit with one type or, for a mixture, those of its types."""
    if fit.model.get_capability(LatentTypes):
        return [*build_type_notes(fit), str(fit.dispersion)]
    if fit.estimate.termination is Termination.UNBOUNDED_BELOW:
        return []
    return [str(fit.specification), str(fit.dispersion)]


def _format_heading(fit: FitState) -> list[str]:
    data = fit.demonstrations
    episode_count, decision_count = data.sample_size
    title = _STATUS_TITLES[fit.status]
    if fit.status == "boundary" and fit.estimate.problem.radius is None:
        title = "Converged at a bound"
    steps = format_count(len(fit.estimate.objective_values), "step")
    return [
        f"{_METHOD_TITLES[fit.method]} fit: {'population data, ' if data.is_population else ''}"
        f"{format_count(decision_count, 'decision')} in "
        f"{format_count(episode_count, data.episode_noun)}",
        fit.model.format_description(),
        f"{title} after {steps}; log-likelihood {fit.log_likelihood:.3f} "
        f"({fit.log_likelihood / data.decisions:.4f} per decision)",
    ]


def format_status_note(fit: FitState) -> str:
    """Return the cause of any status but "converged", and the remedy."""
    if fit.status == "converged":
        return ""
    if fit.status == "unbounded":
        return format_unbounded_note(fit)
    if fit.status in DEGENERATE_STATUSES:
        return format_degeneracy_note(fit.reward_fit)
    if fit.estimate.problem.radius is None:
        return ""
    note = (
        f"The norm constraint is active, at radius {fit.estimate.problem.radius:g}. The standard "
        "errors describe the constrained optimum, not the unconstrained one."
    )
    # The squared distance, in standard errors, to the unconstrained estimate.
    iterate = fit.estimate.iterate
    if iterate.gradient @ np.linalg.pinv(iterate.information) @ iterate.gradient < 4:
        note += (
            " The constraint barely binds, so the estimate is not normally distributed and the "
            "intervals are approximate."
        )
    return note


def _format_bounds_note(fit: FitState) -> str:
    is_at_bound = fit.estimate.is_at_bound
    if not is_at_bound.any():
        return ""
    return (
        f"At a bound: {format_selected_names(fit.names, is_at_bound)}. The estimates are then not "
        "normally distributed. The standard errors ignore the bounds, so the intervals hold, "
        "conservatively, for any true value within them."
    )


def _format_attenuation_note(fit: FitState) -> str:
    if fit.estimate.has_uncorrected_attenuation:
        return (
            "Noise in estimated transitions can bias coefficients toward 0. With over "
            f"{MAX_CORRECTED_PARAMETERS:,} coefficients that bias is not corrected. The standard "
            "errors include it, and are infinite if it is material."
        )
    if (correction := fit.estimate.correction) is None:
        return ""
    names, theta, uncorrected = fit.names, fit.estimate.theta, correction.uncorrected_theta
    errors = np.sqrt(np.maximum(fit.uncertainty.covariance.diagonal(), np.finfo(float).tiny))
    index = int(np.argmax(np.abs(theta - uncorrected) / errors * fit.identification.determined))
    note = (
        "The coefficients are corrected for attenuation, the bias that noise in the estimated "
        f"transitions causes. The largest correction moves {names[index]} from "
        f"{uncorrected[index]:.4g} to {theta[index]:.4g}."
    )
    is_weak = correction.weak_directions.any(axis=1) | np.isinf(fit.default_profiles).any(axis=1)
    if is_weak.any():
        note += (
            f" The interval is unbounded for {format_selected_names(names, is_weak)}: the "
            "transitions are too noisy to distinguish the actions' effects from sampling error. "
            "Add episodes, use fewer states, or give a `structure`."
        )
    return note


def _format_covariance_note(fit: FitState) -> str:
    note = f"Standard errors are {fit.uncertainty.description}."
    if not fit.model.tags.has_transitions:
        return note
    if not fit.model.tags.has_estimated_transitions:
        return f"{note} They treat the transitions as known."
    if fit.covariance_options.is_model_based:
        return (
            f"{note} They leave out the uncertainty of the estimated transitions, which "
            "errors='robust' includes."
        )
    return f"{note} They include the uncertainty of the estimated transitions."


def _format_profile_note(fit: FitState) -> str:
    is_profiled = ~np.isnan(fit.default_profiles[:, 0])
    if not is_profiled.any():
        return ""
    if fit.estimate.correction:
        return (
            f"For {format_selected_names(fit.names, is_profiled)}, the error grows with the "
            "coefficient, so the intervals and p-values come from the score test, not from z."
        )
    cause = "bounded or far" if fit.estimate.problem.has_bounds else "far"
    return (
        f"The loss is {cause} from quadratic in {format_selected_names(fit.names, is_profiled)}. "
        "Their intervals and p-values come from the profile likelihood, not from z."
    )


def _format_approximation_note(fit: FitState) -> str:
    approximation = fit.approximation
    if approximation is None:
        return ""
    parts = fit.error_parts
    errors = "; ".join(
        f"{name} {_join_words([f'{error:.2g}' for error in row])}"
        for name, *row in parts.itertuples()
        if row[-1] < np.inf
    )
    sources = _join_words(list(parts.columns)).capitalize()
    error_note = errors and f"{sources} errors: {errors}."
    return " ".join(filter(None, [approximation.warning, approximation.description, error_note]))


def _join_words(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}"


def _format_model_notes(fit: FitState) -> list[str]:
    notes = fit.model.get_capability(SummaryNotes)
    return notes.format_notes(fit.demonstrations, fit.estimate.theta) if notes else []


def _format_weights_note(fit: FitState) -> str:
    data = fit.demonstrations
    if data.is_population or not data.is_weighted:
        return ""
    if data.weight_type == "sampling":
        return (
            "The weights are sampling weights: their scale changes no estimate or error. The "
            f"effective sample size is {data.episodes / data.design_effect:,.0f} "
            f"{data.episode_noun}s."
        )
    return (
        "The weights are frequency weights: a weight of 3 counts as three identical "
        f'{data.episode_noun}s. Survey weights need weight_type="sampling" '
        "(--weight-type sampling)."
    )


def _format_penalty_note(fit: FitState) -> str:
    penalty = fit.estimate.problem.penalty
    if not penalty:
        return ""
    return (
        f"A penalty of {penalty:g} shrinks the coefficients toward 0. The intervals are for the "
        "penalized optimum, and exclude its bias."
    )


def _build_step_constant_notes(fit: FitState) -> list[str | NoteTable]:
    """Test for a constant reward per step, if no feature can offset the entropy of continuing."""
    problem = fit.estimate.problem
    model = problem.model.with_step_constant()
    if model is None:
        return []
    note = (
        f"Actions affect the length of each {problem.demonstrations.episode_noun}, and no feature "
        "is a constant per step. Each further decision adds entropy, so the model implies a "
        "preference for continuing, which can bias every coefficient."
    )
    untested_note = f"{note} A constant could not be tested on these data."
    try:
        extended = estimate_parameters(
            replace(problem, model=model, radius=None, penalty=0.0),
            initial_theta=np.append(fit.estimate.theta, 0.0),
        )
    except FitError, InputError:
        return [untested_note]
    identification = Identification.from_estimate(extended)
    if identification.rank <= fit.identification.rank:
        return []
    if problem.demonstrations.is_population and identification.determined[-1]:
        return [f"{note} A constant would be {extended.theta[-1]:.4g}."]
    uncertainty = compute_robust_covariance(extended)
    if not identification.determined[-1] or uncertainty.unavailable_directions is not None:
        return [untested_note]
    errors = np.sqrt(np.maximum(uncertainty.covariance.diagonal(), 0.0))
    errors[~identification.determined] = np.inf
    value, error = extended.theta[-1], errors[-1]
    p_value = compute_p_value(value, error, uncertainty.degrees_of_freedom)
    note += f" A constant would be {value:.4g} (error {error:.2g}, p = {p_value:.2g})"
    if not p_value < 0.05:
        return [f"{note}: it is not significant."]
    rows = [
        [name, *_format_estimate_cells(*fitted), *_format_estimate_cells(*refitted)]
        for name, fitted, refitted in zip(
            model.names,
            [*zip(fit.theta, fit.se, strict=True), (0.0, 0.0)],
            zip(extended.theta, errors, strict=True),
            strict=True,
        )
    ]
    rows[-1][1:3] = "-", "-"
    qualifier = " and no penalty or radius" * problem.depends_on_norm
    return [
        f"{note}: add one to the features. The fit with it, with robust errors{qualifier}, has "
        f"log-likelihood {FitState(extended, fit.covariance_options).log_likelihood:.3f}:",
        NoteTable(["feature", "as fitted", "std. error", "with constant", "std. error"], rows),
    ]


def _format_estimate_cells(value: float, error: float) -> list[str]:
    return [format_estimate(value, error), format_estimate(error, error)]
