"""A score test of whether the same coefficients fit all states and steps.

Under a correct model, a decision's score has mean 0 given its history. Each independent unit g has
a moment vector m_g: its whitened scores summed by cell, where a cell is a bin of states or of
steps, less the part that the fit has matched. The test uses the U-statistic

    sum over g != h of m_g . m_h,

standardized and made normal by the Wilson-Hilferty transformation. The omitted terms g = h carry
the fourth moments, which inflate the type I error of information-matrix tests unless n is huge.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import Evaluation
from fastirl.data.episodes import Episodes
from fastirl.data.grouping import SamplingUnits, group_by_cluster
from fastirl.data.groups import Groups
from fastirl.estimation.estimate import Estimate, estimate_parameters
from fastirl.inference.monte_carlo import has_large_monte_carlo_error
from fastirl.optimize.newton import Termination
from fastirl.utils.arrays import Array, Floats, Ints, compute_offsets, concatenate_ranges
from fastirl.utils.exceptions import FitError, InputError

_STEP_BIN_COUNT = 3
_MAX_MOMENT_COUNT = 96
_MIN_DECISIONS_PER_MOMENT = 10
# Added to each cell's information, as a fraction of the mean, so that rare events cannot dominate.
_INFORMATION_REGULARIZATION = 0.2
_MIN_CLUSTER_COUNT = 50
_MIN_CLUSTERS_PER_COEFFICIENT = 25
_MIN_DECISION_COUNT = 150
_TARGET_BLOCK_COUNT = 1000
_MAX_OUTLIER_COUNT = 256
_BATCH_ELEMENT_COUNT = 1 << 20
# Above this count, a subsample of the units is tested, so that the test costs less than the fit.
_MAX_DECISION_COUNT = 250_000
# The cost is quadratic in the number of coefficients. Above the first count, the subsample shrinks.
_MAX_COEFFICIENTS_AT_FULL_SAMPLE, _MAX_COEFFICIENT_COUNT = 100, 500
_DEGENERATE_SCORES_REASON = "too few of the choices have a non-zero score"


@dataclass(frozen=True)
class Specification:
    """The result of the specification test. If it was skipped, `untested` gives the reason.

    Notes
    -----
    The test is skipped with too few decisions or clusters, with very many coefficients, and where
    the noise of estimated transitions or Monte Carlo draws would be mistaken for misspecification.
    Large data sets are subsampled. It has no power with one state and one step, and can miss
    deviations that cancel between neighboring states.
    """

    statistic: float = math.nan
    """Standard normal under a correct model, and large otherwise; NaN if the test was skipped."""
    untested: str = ""
    """Why the test was skipped; empty if it ran."""
    sampled: float | None = None
    """The number of tested decisions, if they are a subsample."""

    @property
    def p_value(self) -> float:
        """The one-sided p-value; NaN if the test was skipped."""
        return float(ndtr(-self.statistic))

    def __str__(self) -> str:
        if self.untested:
            return f"The model was not tested against the data: {self.untested}."
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        sample = "" if self.sampled is None else f" on a sample of {self.sampled:,.0f} decisions"
        details = f"score test{sample}, z = {self.statistic:.2f}, one-sided {p_value}"
        if self.p_value >= 0.05:
            return f"No sign that the coefficients vary between states or steps ({details})."
        return (
            f"The data reject the model: the coefficients vary between states or steps ({details})."
            " The estimates describe its closest approximation. A feature may be missing, or the "
            "discount or horizon may be wrong."
        )


def maximize_likelihood(estimate: Estimate) -> Estimate | None:
    """Return the unregularized maximum likelihood estimate, refitting if necessary; else None."""
    problem = estimate.problem
    is_regularized = problem.penalty or estimate.status == "boundary"
    if problem.estimator.is_likelihood and not is_regularized and not estimate.correction:
        return estimate
    try:
        return estimate_parameters(
            replace(problem.without_correction(), method="mle", radius=None, penalty=0.0),
            initial_theta=None if estimate.status == "unbounded" else estimate.theta,
        )
    except FitError, InputError:
        return None


def run_specification_test(
    estimate: Estimate, fit_likelihood: Callable[[], Estimate | None]
) -> Specification:
    """Test the model at the result of `fit_likelihood`, which is `maximize_likelihood`'s."""
    problem, data = estimate.problem, estimate.problem.demonstrations
    if problem.model.get_capability(LatentTypes):
        return Specification(untested="the test of states and steps is for a single type")
    if data.is_population:
        return Specification(untested="a known policy is not a sample; `compare` measures the gap")
    if data.is_out_of_core:
        return Specification(untested="they are read in parts; fit a sample of them to test it")
    if (coefficient_count := len(problem.names)) > _MAX_COEFFICIENT_COUNT:
        return Specification(
            untested=f"the test is for up to {_MAX_COEFFICIENT_COUNT} coefficients"
        )
    size_factor = min(_MAX_COEFFICIENTS_AT_FULL_SAMPLE / coefficient_count, 1.0)
    max_decisions, decision_count = _MAX_DECISION_COUNT * size_factor, data.decisions
    units = group_by_cluster(data)
    if decision_count < _MIN_DECISION_COUNT:
        return Specification(untested=f"they are too few; it takes {_MIN_DECISION_COUNT} decisions")
    # Each unit's leverage inflates the statistic, unless there are many units.
    rank = len(estimate.rank_analysis.information_factor)
    min_units = max(_MIN_CLUSTER_COUNT, _MIN_CLUSTERS_PER_COEFFICIENT * rank)
    # A sampling weight that depends on an episode's choices correlates its blocks' scores.
    if units.kind != "clusters" and data.weight_type == "frequency":
        block_length = math.ceil(min(decision_count, max_decisions) / _TARGET_BLOCK_COUNT)
        units = _split_into_blocks(units, block_length)
    elif units.unit_count < min_units:
        return Specification(untested=f"they are too few; it takes {min_units} {units.kind}")
    if has_large_monte_carlo_error(estimate):
        return Specification(untested="the error of its draws would resemble misspecification")
    if (fitted := fit_likelihood()) is None:
        return Specification(untested="its likelihood could not be maximized")
    estimate = fitted
    # The reference information is 1, so this drops the directions along which the fit diverged.
    basis = compute_whitening_matrix(estimate.iterate.information, 1e-5)
    if estimate.optimum.termination is not Termination.CONVERGED or not basis.size:
        return Specification(untested="no coefficient has a finite estimate")
    whitening = estimate.objective.coordinates.whitening @ basis
    evaluation = estimate.iterate.evaluation
    if problem.model.tags.has_estimated_transitions and _has_large_first_stage_error(
        evaluation, whitening, units
    ):
        return Specification(
            untested="the error of its estimated transitions would resemble misspecification"
        )
    if units.kind == "blocks":
        min_units = max(min_units, _TARGET_BLOCK_COUNT)
    sample = _subsample_units(units, max_decisions, min_units)
    result = _run_score_test(
        evaluation.fix_first_stage(), whitening, data, sample, is_subsample=sample is not units
    )
    if sample is units:
        return result
    groups = sample.groups
    weights = groups.segment_weights * np.repeat(sample.multiplicities, np.diff(groups.offsets))
    return replace(result, sampled=float(weights @ (groups.segment_stops - groups.segment_starts)))


class _DecisionSegments(NamedTuple):
    """Sampling units with one segment for each decision."""

    groups: Groups
    """One group per unit."""
    weights: Floats
    """Each decision's weight, times the multiplicity of its unit."""

    @classmethod
    def from_units(cls, units: SamplingUnits) -> Self:
        groups = units.groups
        lengths = groups.segment_stops - groups.segment_starts
        offsets = compute_offsets(lengths)[groups.offsets]
        starts = concatenate_ranges(groups.segment_starts, lengths)
        episodes = np.repeat(groups.segment_episodes, lengths)
        segment_weights = np.repeat(groups.segment_weights, lengths)
        weights = segment_weights * np.repeat(units.multiplicities, np.diff(offsets))
        return cls(Groups(offsets, episodes, starts, starts + 1, segment_weights), weights)


def compute_whitening_matrix(information: Floats, min_eigenvalue: float) -> Floats:
    """Return a basis with unit information, without the eigenvalues up to `min_eigenvalue`."""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_kept = eigenvalues > min_eigenvalue
    return eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])


def _subsample_units(units: SamplingUnits, max_decisions: float, min_units: int) -> SamplingUnits:
    """Return `units` or, above `max_decisions`, a subsample that is drawn with a fixed seed."""
    groups, group_count = units.groups, len(units.multiplicities)
    fraction = max_decisions / (groups.segment_stops - groups.segment_starts).sum()
    sample_size = max(math.ceil(fraction * group_count), min_units)
    if sample_size >= group_count:
        return units
    indices = np.sort(np.random.default_rng(0).choice(group_count, sample_size, replace=False))
    return replace(
        units, groups=groups.select_groups(indices), multiplicities=units.multiplicities[indices]
    )


def _has_large_first_stage_error(
    evaluation: Evaluation, whitening: Floats, units: SamplingUnits
) -> bool:
    """Return whether estimating the transitions adds more than 5% to the scores' variance."""
    scores, fixed_scores = (
        source.compute_scores(units.groups, with_information=False)[0]
        for source in (evaluation, evaluation.fix_first_stage())
    )
    internal = units.multiplicities @ np.sum(((scores - fixed_scores) @ whitening) ** 2, axis=1)
    external = np.sum(whitening * (evaluation.compute_first_stage_variance() @ whitening))
    return bool(internal + external > whitening.shape[1] / 20)


def _split_into_blocks(units: SamplingUnits, block_length: int) -> SamplingUnits:
    """Split one-episode units into blocks, whose scores are uncorrelated under a correct model."""
    _, episodes, _, lengths, weights = units.groups
    block_counts = -(-lengths // block_length)
    parents = np.repeat(np.arange(len(lengths)), block_counts)
    starts = (np.arange(len(parents)) - compute_offsets(block_counts)[parents]) * block_length
    stops = np.minimum(starts + block_length, lengths[parents])
    groups = Groups(np.arange(len(parents) + 1), episodes[parents], starts, stops, weights[parents])
    return SamplingUnits(groups, units.multiplicities[parents], "blocks", block_length)


def _run_score_test(
    evaluation: Evaluation,
    whitening: Floats,
    episodes: Episodes,
    units: SamplingUnits,
    *,
    is_subsample: bool,
) -> Specification:
    decisions, rank = _DecisionSegments.from_units(units), whitening.shape[1]
    moment_count = min(decisions.weights.sum() / _MIN_DECISIONS_PER_MOMENT, _MAX_MOMENT_COUNT)
    state_bins, step_bins = _assign_bins(episodes, decisions, max(int(moment_count / rank), 2))
    information = _compute_bin_information(evaluation, decisions, state_bins, step_bins)
    if is_subsample:
        # Whitening by the subsample's information removes what a fit to it alone would match.
        total_information = whitening.T @ information.sum(axis=(0, 1)) @ whitening
        basis = compute_whitening_matrix(total_information, 1e-9)
        if not basis.size:
            return Specification(untested=_DEGENERATE_SCORES_REASON)
        whitening, rank = whitening @ basis, basis.shape[1]
    information = whitening.T @ information @ whitening
    state_bin_count, step_bin_count = information.shape[:2]
    ridge = np.concatenate(
        [
            np.full(count, _INFORMATION_REGULARIZATION / count)
            for count in (state_bin_count, step_bin_count)
        ]
    )
    # The cells are the state bins, followed by the step bins.
    information = np.concatenate([information.sum(axis=1), information.sum(axis=0)])
    scale = np.linalg.inv(np.linalg.cholesky(information + ridge[:, None, None] * np.eye(rank)))
    # The residual variance of the cells, once the fit has matched the total score.
    if np.vdot(scale @ (information - information @ information), scale) < 1e-3:
        return Specification(untested="it has a coefficient for all that the test compares")

    cells, cell_count = np.column_stack([state_bins, step_bins + state_bin_count]), len(information)
    accumulator = _UStatisticAccumulator(cell_count * rank)
    projection = (scale @ information).reshape(-1, rank).T
    batches = _iter_cell_score_sums(evaluation, whitening, decisions.groups, cells, cell_count)
    for batch, sums in batches:
        moment_vectors = (sums @ scale.swapaxes(1, 2)).swapaxes(0, 1).reshape(sums.shape[1], -1)
        moment_vectors -= sums[:state_bin_count].sum(axis=0) @ projection
        accumulator.add_batch(moment_vectors, units.multiplicities[batch])
    return accumulator.compute_result()


class _UStatisticAccumulator:
    """Sums of powers of K[g, h] = m_g . m_h over distinct units, without forming K."""

    def __init__(self, size: int) -> None:
        self.moment_sum, self.sixth_power_sum = np.zeros(size), 0.0
        self.gram, self.norm_weighted_gram = np.zeros((2, size, size))
        # The longest vectors, which rare choices cause, times the cube root of their multiplicity.
        self.outliers, self.outlier_sixth_powers = np.zeros((0, size)), np.zeros(0)

    def add_batch(self, moment_vectors: Floats, multiplicities: Floats) -> None:
        """Add G units. `moment_vectors`, (G, size), is overwritten."""
        squared_norms = np.einsum("ij,ij->i", moment_vectors, moment_vectors)
        sixth_powers = multiplicities * squared_norms**3
        self.moment_sum += multiplicities @ moment_vectors
        self.sixth_power_sum += sixth_powers.sum()
        indices = _find_outlier_indices(sixth_powers)
        new_outliers = moment_vectors[indices] * np.cbrt(multiplicities[indices])[:, None]
        outliers = np.vstack([self.outliers, new_outliers])
        outlier_powers = np.append(self.outlier_sixth_powers, sixth_powers[indices])
        indices = _find_outlier_indices(outlier_powers)
        self.outliers, self.outlier_sixth_powers = outliers[indices], outlier_powers[indices]
        moment_vectors *= np.sqrt(multiplicities)[:, None]
        self.gram += moment_vectors.T @ moment_vectors
        moment_vectors *= np.sqrt(squared_norms)[:, None]
        self.norm_weighted_gram += moment_vectors.T @ moment_vectors

    def compute_result(self) -> Specification:
        """Return the standardized U-statistic."""
        gram, weighted_gram = self.gram, self.norm_weighted_gram
        variance = 2 * (np.vdot(gram, gram) - weighted_gram.trace())
        if not variance > 1e-9 * weighted_gram.trace():
            return Specification(untested=_DEGENERATE_SCORES_REASON)
        triangle_sum = np.vdot(gram @ gram - 3 * weighted_gram, gram) + 2 * self.sixth_power_sum
        products = self.outliers @ self.outliers.T
        cube_sum = np.vdot(products * products, products) - self.outlier_sixth_powers.sum()
        # The mean and skewness of the studentized sum of K, to first order.
        mean = -2 * cube_sum / variance**1.5
        skew = max(8 * (triangle_sum - cube_sum) / variance**1.5, 1e-3)
        score = (self.moment_sum @ self.moment_sum - gram.trace()) / math.sqrt(variance) - mean
        # The Wilson-Hilferty transformation.
        return Specification(float(6 / skew * (np.cbrt(1 + skew * score / 2) - 1) + skew / 6))


def _find_outlier_indices(sizes: Floats) -> Ints:
    return np.argpartition(-sizes, min(_MAX_OUTLIER_COUNT, len(sizes)) - 1)[:_MAX_OUTLIER_COUNT]


def _assign_bins(
    episodes: Episodes, decisions: _DecisionSegments, max_state_bins: int
) -> tuple[Ints, Ints]:
    """Return each decision's state bin and step bin."""
    labels, (_, episode_indices, starts, _, _) = episodes.state_sequences.labels, decisions.groups
    states = episodes.get_decision_states(episode_indices, starts)
    numbers = None if labels is None else labels.numeric_values
    if numbers is not None and (numbers % 1).any():  # measurements that were read from a table
        states = numbers.take(states, axis=0)
    elif labels is not None:
        # Sort by label, so that the order of a table's rows does not matter.
        array = labels.array
        order = np.argsort([*map(str, array)] if array.dtype == object else array)
        states = np.argsort(order).take(states)
    if states.ndim > 1:  # bin by the first principal component
        states = states.reshape(len(states), -1)
        deviations = states.std(axis=0)
        standardized = (states - states.mean(axis=0)) / np.where(deviations > 0, deviations, 1.0)
        states = standardized @ np.linalg.eigh(standardized.T @ standardized)[1][:, -1]
    steps = episodes.first_step[episode_indices] + starts
    return (
        _assign_quantile_bins(states, decisions.weights, max_state_bins),
        _assign_quantile_bins(steps, decisions.weights, _STEP_BIN_COUNT),
    )


def _assign_quantile_bins(values: Array, weights: Floats, max_bins: int) -> Ints:
    """Return consecutive bin indices of about equal total weight. Equal values share a bin."""
    if values.dtype.kind != "i" or values.min() < 0 or values.max() > len(values):
        values = np.unique(values, return_inverse=True)[1]
    masses = np.bincount(values, weights)
    quantiles = (np.cumsum(masses) - masses / 2) / masses.sum()
    bins = np.minimum((quantiles * max_bins).astype(np.int64), max_bins - 1)
    return np.searchsorted(np.unique(bins[masses > 0]), bins)[values]


def _compute_bin_information(
    evaluation: Evaluation, decisions: _DecisionSegments, state_bins: Ints, step_bins: Ints
) -> Floats:
    """Return the information of the decisions, (state bins, step bins, d, d)."""
    shape = state_bins.max() + 1, step_bins.max() + 1
    bins = (state_bins * shape[1] + step_bins).astype(np.int16)
    order, counts = np.argsort(bins, kind="stable"), np.bincount(bins, minlength=math.prod(shape))
    starts = decisions.groups.segment_starts[order]
    episodes, weights = decisions.groups.segment_episodes[order], decisions.weights[order]
    groups = Groups(compute_offsets(counts[counts > 0]), episodes, starts, starts + 1, weights)
    matrices = evaluation.compute_scores(groups, with_information=True)[1]
    assert matrices is not None
    information = np.zeros((len(counts), *matrices.shape[1:]))
    information[counts > 0] = matrices
    return information.reshape(*shape, *matrices.shape[1:])


def _iter_cell_score_sums(
    evaluation: Evaluation, whitening: Floats, groups: Groups, cells: Ints, cell_count: int
) -> Iterator[tuple[slice, Floats]]:
    """Yield batches of units, and their whitened scores summed by cell: (cells, units, rank)."""
    offsets, width = groups.offsets, max(len(whitening), 8)
    batch_indices = (offsets + cell_count * np.arange(len(offsets))) * width // _BATCH_ELEMENT_COUNT
    starts = np.flatnonzero(np.diff(batch_indices[:-1], prepend=-1))
    for start, stop in zip(starts, [*starts[1:], len(offsets) - 1], strict=True):
        batch, unit_count = groups.slice_groups(int(start), int(stop)), stop - start
        decision_offsets = np.arange(batch.offsets[-1] + 1)
        by_decision = batch._replace(offsets=decision_offsets)
        scores = evaluation.compute_scores(by_decision, with_information=False)[0] @ whitening
        unit_indices = np.repeat(np.arange(unit_count), np.diff(batch.offsets))
        rows = (cells[offsets[start] : offsets[stop]] * unit_count + unit_indices[:, None]).ravel()
        indicator = sparse.csc_array(
            (np.ones(len(rows)), rows, cells.shape[1] * decision_offsets),
            (cell_count * unit_count, len(unit_indices)),
        )
        yield slice(start, stop), (indicator @ scores).reshape(cell_count, unit_count, -1)
