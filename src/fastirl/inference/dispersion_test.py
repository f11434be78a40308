"""A score test of whether the coefficients vary between people.

If everyone has the same coefficients, a person's past scores do not predict the next. With s_ib and
I_ib the whitened score and information of block b of person i's decisions, the test sums

    u_i = sum_b (h_ib - m) . s_ib,      h_ib = p / sqrt(|p|^2 + c),   p = sum over a < b of s_ia,

where the regression coefficient m removes the effect of estimating theta. With h = p, this is the
score for a variance of the coefficients (Chesher 1984, "Testing for neglected heterogeneity",
Econometrica 52(4)) without its squared terms. The sum is a martingale, with the variance

    sum_ib (h_ib - m)' I_ib (h_ib - m).

Bounding h, and using this variance, keep the type I error right when some choices are rare. Neither
the blocks nor the choice of people may depend on a person's later decisions, as the length of an
episode does.

In a mixture the test is of variation within the types. Type k has its own u_ik, and with the
posteriors q_ik the sum of q_ik u_ik over k has mean 0. The test sums its residual on the scores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr

from fastirl.base.fitted_basis import FittedBasis
from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import Evaluation
from fastirl.data.grouping import SamplingUnits, group_by_cluster
from fastirl.data.groups import Groups
from fastirl.estimation.estimate import Estimate
from fastirl.estimation.identification import DEGENERATE_STATUSES
from fastirl.inference.monte_carlo import has_large_monte_carlo_error
from fastirl.inference.specification_test import compute_whitening_matrix
from fastirl.optimize.newton import Termination
from fastirl.utils.arrays import Floats, Ints, compute_offsets, concatenate_ranges

# Eight blocks keep 7/8 of the pairs of a person's decisions.
_BLOCK_COUNT = 8
_MIN_PERSON_COUNT, _MIN_PEOPLE_PER_COEFFICIENT, _MAX_COEFFICIENT_COUNT = 30, 2, 50
# Above this many entries of information matrices, a systematic sample of the people is tested.
_MAX_ELEMENT_COUNT = 2**21
# c, as a fraction of the mean squared score of a person.
_SATURATION = 0.5
# The weight of the sum of u_i^2 in the variance, which offsets the skewness of the sum.
_EMPIRICAL_WEIGHT = 0.3
# Relative to the reference information. Below it are the directions along which a fit diverged.
_MIN_INFORMATION = 1e-5


@dataclass(frozen=True)
class Dispersion:
    """The result of the dispersion test. If it was skipped, `untested` gives the reason."""

    statistic: float = math.nan
    """Standard normal if people do not differ, and large otherwise; NaN if the test was skipped."""
    untested: str = ""
    """Why the test was skipped; empty if it ran."""
    units: str = "people"
    """What the test compared, in the plural."""
    allows_types: bool = True
    """Whether latent types are a remedy for this model."""

    @property
    def p_value(self) -> float:
        """The one-sided p-value; NaN if the test was skipped."""
        return float(ndtr(-self.statistic))

    def __str__(self) -> str:
        if self.untested:
            return f"Differences between {self.units} were not tested: {self.untested}."
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
        details = f"dispersion test, z = {self.statistic:.2f}, one-sided {p_value}"
        if self.p_value >= 0.05:
            return f"No sign that the coefficients vary between {self.units} ({details})."
        types = ", or use `compare_type_counts` to select a number of latent types"
        return (
            f"The coefficients vary between {self.units} ({details}). Add what distinguishes them "
            f"to the features{types * self.allows_types}."
        )


def run_dispersion_test(
    estimate: Estimate, fit_likelihood: Callable[[], Estimate | None]
) -> Dispersion:
    """Run the test at the result of `fit_likelihood`, the unregularized maximum likelihood fit."""
    data, coefficient_count = estimate.problem.demonstrations, len(estimate.theta)
    has_clusters = not data.is_out_of_core and data.clusters is not None
    noun = "clusters" if has_clusters else f"{data.episode_noun}s"
    if types := estimate.problem.model.get_capability(LatentTypes):
        noun += " of the same type"

    def skip_test(reason: str) -> Dispersion:
        return Dispersion(untested=reason, units=noun)

    if estimate.status in DEGENERATE_STATUSES:
        return skip_test("the mixture has too many types")
    if data.is_population or data.is_out_of_core:
        return skip_test("the test needs a sample that is in memory")
    if coefficient_count > _MAX_COEFFICIENT_COUNT:
        return skip_test(f"the test is for up to {_MAX_COEFFICIENT_COUNT} coefficients")
    if has_clusters and data.weight_type == "frequency" and data.is_weighted:
        return skip_test("frequency weights hide the order of their decisions")
    units = group_by_cluster(data)
    sizes = np.add.reduceat(units.groups.segment_stops, units.groups.offsets[:-1])
    min_count = max(_MIN_PERSON_COUNT, _MIN_PEOPLE_PER_COEFFICIENT * coefficient_count)
    if units.multiplicities @ (sizes > 1) < min_count:
        return skip_test(f"it takes {min_count} with more than one decision")
    if has_large_monte_carlo_error(estimate):
        return skip_test("the error of the draws would resemble them")
    fitted = fit_likelihood()
    if fitted is None or fitted.termination is not Termination.CONVERGED:
        return skip_test("the likelihood has no maximum")
    element_count = len(sizes) * _BLOCK_COUNT * max(coefficient_count, 8) ** 2
    indices = np.arange(0, len(sizes), -(-element_count // _MAX_ELEMENT_COUNT))
    sample = _Sample.from_units(units, indices)
    total, variance = (_sum_within_types if types else _sum_single_type)(fitted, sample)
    if not variance > 1e-10:
        return skip_test("too few of the choices have a non-zero score")
    allows_types = estimate.problem.model.get_capability(FittedBasis) is None
    return Dispersion(float(total / np.sqrt(variance)), units=noun, allows_types=allows_types)


class _Sample(NamedTuple):
    """The G people that are tested."""

    indices: Ints
    """(G,): among all the people."""
    groups: Groups
    """Without the sampling weights, which multiply u and not the scores within it."""
    blocks: Groups
    counts: Floats
    """(G,): the frequencies."""
    weights: Floats
    """(G,): the sampling weights."""
    unit_count: float
    """Of all the people."""

    @classmethod
    def from_units(cls, units: SamplingUnits, indices: Ints) -> Self:
        groups, counts = units.groups.select_groups(indices), units.multiplicities[indices]
        sizes = np.diff(groups.offsets)
        weights = np.add.reduceat(groups.segment_weights, groups.offsets[:-1]) / sizes
        groups = groups._replace(segment_weights=groups.segment_weights / weights.repeat(sizes))
        blocks = _split_into_blocks(groups, counts)
        return cls(indices, groups, blocks, counts, weights, units.unit_count)


def _sum_single_type(estimate: Estimate, sample: _Sample) -> tuple[float, float]:
    """Return the sum of u, and its variance."""
    iterate, whitening = estimate.iterate, estimate.objective.coordinates.whitening
    whitening = whitening @ compute_whitening_matrix(iterate.information, _MIN_INFORMATION)
    products, variances = _compute_products(iterate.evaluation, whitening, sample)
    variances += _EMPIRICAL_WEIGHT * (products**2 - variances)
    totals = sample.counts * sample.weights
    return totals @ products, (totals * sample.weights) @ variances


def _sum_within_types(estimate: Estimate, sample: _Sample) -> tuple[float, float]:
    """Return the sum of the residuals of a mixture's u, and its variance."""
    evaluation, reward = estimate.iterate.evaluation, estimate.reward_estimate
    probabilities, pool = evaluation.type_probabilities, reward.problem.model
    assert probabilities is not None
    pool, people = pool.require_capability(LatentTypes).pool, probabilities.people
    products = np.zeros(len(sample.indices))
    for model, columns, posteriors in zip(
        pool.models, pool.columns, probabilities.posteriors + 1e-100, strict=True
    ):
        factors = posteriors / np.average(posteriors, weights=people.weights)
        episodes = people.episodes.with_weights(people.expand_to_episodes(factors))
        loss = model.build_loss(episodes, "mle").center_features()
        own, factor = loss.evaluate(reward.theta[columns]), loss.analyze_rank().information_factor
        scales = np.maximum(np.linalg.norm(factor, axis=0), 1e-300)
        whitening = np.linalg.pinv(factor / scales) * ((scales > 1e-300) / scales)[:, None]
        information = whitening.T @ own.information @ whitening
        whitening = whitening @ compute_whitening_matrix(information, _MIN_INFORMATION)
        weighted = sample._replace(weights=sample.weights * factors[sample.indices])
        products += posteriors[sample.indices] * _compute_products(own, whitening, weighted)[0]
    scores = evaluation.fix_first_stage().compute_scores(sample.groups, with_information=False)[0]
    scores, totals = (
        scores @ estimate.objective.coordinates.whitening,
        sample.counts * sample.weights,
    )
    roots = np.sqrt(totals)
    products -= scores @ np.linalg.lstsq(scores * roots[:, None], products * roots, 1e-6)[0]
    return totals @ products, (totals * sample.weights) @ products**2


def _compute_products(
    evaluation: Evaluation, whitening: Floats, sample: _Sample
) -> tuple[Floats, Floats]:
    """Return each person's u and its conditional variance, each (G,)."""
    scores, information = _compute_block_scores(evaluation, whitening, sample.blocks)
    # Fitting theta makes the scores sum to 0, which correlates those of one person negatively.
    person_scores = scores.sum(axis=1) * sample.weights[:, None]
    scores += np.matvec(information, person_scores[:, None]) / 2
    past = scores.cumsum(axis=1) - scores
    saturation = _SATURATION * max(scores.shape[2], 1) / sample.unit_count
    predictors = past / np.sqrt(np.vecdot(past, past) + saturation)[..., None]
    totals = sample.counts * sample.weights
    predictors -= np.linalg.lstsq(
        np.tensordot(totals, information, 1).sum(axis=0),
        totals @ np.matvec(information, predictors).sum(axis=1),
        1e-10,
    )[0]
    variances = np.vecdot(predictors, np.matvec(information, predictors))
    return np.vecdot(predictors, scores).sum(axis=1), variances.sum(axis=1)


def _compute_block_scores(
    evaluation: Evaluation, whitening: Floats, blocks: Groups
) -> tuple[Floats, Floats]:
    """Return the whitened scores, (G, B, k), and information, (G, B, k, k), of the blocks."""
    is_used, rank = np.diff(blocks.offsets) > 0, whitening.shape[1]
    used_scores, used_information = evaluation.fix_first_stage().compute_scores(
        blocks._replace(offsets=np.append(0, blocks.offsets[1:][is_used])), with_information=True
    )
    assert used_information is not None
    is_used = is_used.reshape(-1, _BLOCK_COUNT)
    scores, information = np.zeros((*is_used.shape, rank)), np.zeros((*is_used.shape, rank, rank))
    scores[is_used] = used_scores @ whitening
    information[is_used] = np.tensordot(
        np.tensordot(used_information, whitening, 1), whitening, (1, 0)
    )
    return scores, information


def _split_into_blocks(groups: Groups, counts: Floats) -> Groups:
    """Return `_BLOCK_COUNT` groups, some perhaps empty, for each of `groups`."""
    lengths, people = groups.segment_stops, np.arange(len(counts)).repeat(np.diff(groups.offsets))
    offsets = compute_offsets(lengths)
    starts = offsets[:-1] - offsets[groups.offsets[people]]
    edges = _find_block_edges(np.diff(offsets[groups.offsets]), counts)
    first_blocks = np.searchsorted(edges, starts, "right") - 1
    piece_counts = (np.searchsorted(edges, starts + lengths) - first_blocks) * (lengths > 0)
    blocks = concatenate_ranges(first_blocks, piece_counts)
    segments = np.arange(len(people)).repeat(piece_counts)
    keys = people[segments] * _BLOCK_COUNT + blocks
    return Groups(
        compute_offsets(np.bincount(keys, minlength=len(counts) * _BLOCK_COUNT)),
        groups.segment_episodes[segments],
        np.maximum(edges[blocks] - starts[segments], 0),
        np.minimum(edges[blocks + 1] - starts[segments], lengths[segments]),
        groups.segment_weights[segments],
    )


def _find_block_edges(sizes: Ints, counts: Floats) -> Ints:
    """Return the quantiles of the index of a random decision of a person who has several."""
    masses = np.bincount(sizes, counts * (sizes > 1) / np.maximum(sizes, 1), 2)
    cumulative = masses[:0:-1].cumsum()[::-1].cumsum()
    levels = (np.arange(1, _BLOCK_COUNT) / _BLOCK_COUNT - 1e-9) * cumulative[-1]
    return np.unique([0, *np.searchsorted(cumulative, levels) + 1, len(cumulative)])
