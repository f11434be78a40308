"""Vuong's test that two models are equally close to the distribution of the data.

With the difference d_g of the log-likelihoods of each of G independent units, the statistic is
z = sum(d) / sqrt(G var(d)). It is asymptotically normal only if the two best-fitting distributions
differ. If they coincide, G var(d) tends to a sum of chi-squares with the weights lambda^2, for the
eigenvalues lambda of

    W = B diag(H_a^-1, -H_b^-1),

where B is the covariance of the stacked scores and H are the Hessians. So the p-value is the
largest of three: that of the variance, that of z, and that of z without the bias trace(W) / 2 of
sum(d), which favors the larger model. Nested models take the likelihood-ratio test instead.

Reference: Vuong (1989), Likelihood ratio tests for model selection and non-nested hypotheses.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from fastirl.base.prediction import DISCOUNT_NAME
from fastirl.data.episodes import Episodes
from fastirl.data.grouping import SamplingUnits, group_by_cluster
from fastirl.data.pooled import PooledEpisodes
from fastirl.inference.covariance import factorize_inverse_hessian
from fastirl.inference.fit_state import FitState
from fastirl.inference.hypothesis_tests import run_likelihood_ratio_test
from fastirl.inference.intervals import compute_p_value
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

# In nats per unit: log-likelihoods that differ by less are equal, to the solver's accuracy.
_EQUALITY_TOLERANCE = 1e-5
_OPTIMUM_TOLERANCE = 1e-3
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class VuongTest:
    """The result of `vuong_test`."""

    statistic: float
    """Vuong's z. It is positive if the first fit has the higher likelihood."""
    p_value: float
    """For the null hypothesis that the models fit equally well."""
    log_likelihood_ratio: float
    """The first fit's log-likelihood less the second's, in nats."""
    relation: str
    """"non-nested", "nested", or "equivalent" if the fits give every unit the same likelihood."""
    basis: str
    """The assumptions of the p-value."""

    def __str__(self) -> str:
        conclusion = "Neither model fits significantly better"
        if self.p_value < _SIGNIFICANCE_LEVEL:
            conclusion = f"The {'first' if self.statistic > 0 else 'second'} model fits better"
        return (
            f"Vuong test: z = {self.statistic:.4g}, p = {self.p_value:.3g}. {conclusion} at the "
            f"{_SIGNIFICANCE_LEVEL:.0%} level.\n{self.basis}"
        )


class _UnitTerms(NamedTuple):
    """Each unit's log-likelihood, (G,), and score, (G, k), where the Hessian is the identity."""

    log_likelihoods: Floats
    scores: Floats


def vuong_test(fit_a: FitState, fit_b: FitState) -> VuongTest:
    """Test whether two models fit the same demonstrations equally well.

    Neither model need be correct. The independent units are the declared clusters, or else the
    episodes.

    Parameters
    ----------
    fit_a, fit_b : Fit
        Maximum likelihood fits, without a penalty or a radius, to the same choices in the same
        order. Their features, dynamics and definitions of the state may differ.

    Returns
    -------
    VuongTest
    """
    for name, fit in (("fit_a", fit_a), ("fit_b", fit_b)):
        _check_fit(fit, name)
    _check_same_choices(fit_a.demonstrations, fit_b.demonstrations)
    units = group_by_cluster(fit_a.demonstrations)
    counts, unit_count = units.multiplicities, units.unit_count
    if unit_count < 2:
        raise InputError(f"The test needs two or more independent {units.kind}. Add some.")
    a, b = (_compute_unit_terms(fit, units) for fit in (fit_a, fit_b))
    differences = a.log_likelihoods - b.log_likelihoods
    ratio = float(counts @ differences)
    if np.abs(differences).max() < _EQUALITY_TOLERANCE:
        return VuongTest(0.0, 1.0, ratio, "equivalent", "The fits predict the same choices.")
    shares = units.compute_episode_fractions(fit_a.demonstrations)
    variance = float(counts @ (differences - shares * ratio) ** 2) * unit_count / (unit_count - 1)
    error = np.sqrt(variance)
    statistic = float(ratio / error)

    smaller, larger = sorted((fit_a, fit_b), key=lambda fit: fit.parameter_count)
    if restrictions := _find_nesting_restrictions(smaller, larger):
        test = run_likelihood_ratio_test(larger.estimate, larger.uncertainty, restrictions)
        # Otherwise `smaller` is not the restricted optimum, as when its bounds differ.
        if larger.estimate.correction or abs(test.statistic / 2 - abs(ratio)) < _OPTIMUM_TOLERANCE:
            basis = f"The models are nested, so z is not normal, and p is from this test:\n{test}"
            return VuongTest(statistic, test.p_value, ratio, "nested", basis)

    scores = np.hstack([a.scores, b.scores])
    signs = np.repeat([1.0, -1.0], [a.scores.shape[1], b.scores.shape[1]])
    weights = np.linalg.eigvals((scores.T * counts) @ scores * signs).real
    mean, spread = np.sum(weights**2), np.sum(weights**4)  # for Satterthwaite's approximation
    variance_p_value = float(chdtrc(mean**2 / spread, variance * mean / spread)) if spread else 0.0
    unbiased_ratio = np.median([0.0, ratio, ratio - weights.sum() / 2])
    p_value = compute_p_value(unbiased_ratio, error, units.degrees_of_freedom)
    basis = f"The independent units are {unit_count:,.0f} {units.kind}."
    if variance_p_value > _SIGNIFICANCE_LEVEL:
        basis += " The two fitted distributions differ by no more than sampling error."
    return VuongTest(statistic, max(p_value, variance_p_value), ratio, "non-nested", basis)


def _check_fit(fit: object, name: str) -> None:
    if not isinstance(fit, FitState):
        raise InputError(f"{name} is a {type(fit).__name__}. Give the result of `fastirl.fit`.")
    if not fit.estimate.problem.is_maximum_likelihood:
        raise InputError(
            f"{name} does not maximize the likelihood. Fit with method='mle' and no `penalty` or "
            "`radius`, or compare the fits with `cross_validate`."
        )
    if fit.demonstrations.is_population or fit.demonstrations.is_out_of_core:
        raise InputError(
            f"The test needs a sample in memory, but {name} is a fit to population data or to "
            "data that are read in parts. Fit a sample of them."
        )


def _check_same_choices(a: Episodes, b: Episodes) -> None:
    """Raise `InputError` unless the actions, weights and clusters are the same, in order."""
    sets = [data.input_sets if isinstance(data, PooledEpisodes) else [data] for data in (a, b)]
    actions = [
        [entry for part in parts for entry in part.action_sequences.labeled_entries.tolist()]
        for parts in sets
    ]
    if len(a) != len(b):
        cause = f"they have {len(a):,} and {len(b):,} {a.episode_noun}s"
    elif not np.array_equal(a.lengths, b.lengths) or actions[0] != actions[1]:
        cause = "their choices, or the order of them, differ"
    elif a.weight_type != b.weight_type or not np.allclose(a.weights, b.weights, 1e-12, 0.0):
        cause = "their weights differ"
    elif not all(
        map(np.array_equal, group_by_cluster(a).groups, group_by_cluster(b).groups, strict=True)
    ):
        cause = "their clusters differ"
    else:
        return
    raise InputError(f"The fits are to different data: {cause}. Fit both to the same ones.")


def _compute_unit_terms(fit: FitState, units: SamplingUnits) -> _UnitTerms:
    estimate = fit.estimate
    evaluation = estimate.iterate.evaluation
    whitening = estimate.objective.coordinates.whitening @ factorize_inverse_hessian(estimate)
    scores = evaluation.compute_scores(units.groups, with_information=False)[0]
    scores = scores + np.outer(
        units.compute_episode_fractions(fit.demonstrations), evaluation.gradient
    )
    return _UnitTerms(evaluation.compute_log_likelihoods(units.groups), scores @ whitening)


def _find_nesting_restrictions(smaller: FitState, larger: FitState) -> dict[str, float]:
    """Return the values of coefficients that reduce `larger` to `smaller`; {} if there are none."""
    smaller_fixed, larger_fixed = (f.estimate.problem.constraints.fixed for f in (smaller, larger))
    free_names = set(smaller.names) - smaller_fixed.keys()
    if not free_names <= set(larger.names) - larger_fixed.keys():
        return {}
    values = smaller.theta.to_dict()
    if larger.estimate.problem.estimates_discount:
        values.setdefault(DISCOUNT_NAME, smaller.model.tags.discount or 0.0)
    theta = np.array([values.get(name, 0.0) for name in larger.names])
    value = larger.estimate.problem.build_loss().evaluate(theta).value
    if not abs(value + smaller.log_likelihood) < _EQUALITY_TOLERANCE:
        return {}
    is_tested = larger.identification.determined | larger.identification.divergent_directions.any(
        axis=1
    )
    names = [name for name in larger.names if name not in free_names and name not in larger_fixed]
    if not all(is_tested[larger.names.index(name)] for name in names):
        return {}
    return {name: values.get(name, 0.0) for name in names}
