"""Starting points for a mixture.

Starts that are alike reach the same local optimum, so these differ in kind and in spread. Most
split one type of the best fit with one type fewer: along a single coefficient, along the direction
in which people's scores vary most, or as a random partition of the people would. The others draw
all types around their one-type fits. Spreads are in standard errors of one person's estimate.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastirl.base.latent_types import LatentTypes
from fastirl.base.model import Model
from fastirl.data.people import People
from fastirl.estimation.problem import Problem
from fastirl.utils.arrays import Floats, Ints

# The spread of each pass over the coefficients.
_AXIS_SPREADS = (3.0, -6.0, 1.5, -3.0, 6.0, -1.5)
_RANDOM_SPREAD_RANGE = (1.5, 8.0)
# This fraction of the reference information bounds the spread of a coefficient that diverges.
_INFORMATION_FLOOR = 1e-3


class _SingleTypeFit(NamedTuple):
    """One type's model, fitted to all the people."""

    theta: Floats
    own_indices: Ints
    """(m,): the coefficients that no other type shares."""
    information: Floats
    """(m, m): of those coefficients, for one person."""
    whitening: Floats
    """(m, r): a basis of their identified directions with unit `information`."""


class StartGenerator:
    """Generates the starts of `problem`, whose model is a mixture.

    `fit_theta` returns the estimate of another problem.
    """

    def __init__(self, problem: Problem, fit_theta: Callable[[Problem], Floats]) -> None:
        # A hypothesis test's equations are on the coefficients of this mixture alone.
        constraints = replace(problem.constraints, equations=None)
        self._problem = replace(problem.without_correction(), constraints=constraints)
        self._fit_theta = fit_theta
        self._types = types = problem.model.require_capability(LatentTypes)
        self.people = People.from_episodes(problem.demonstrations)
        user_counts = np.bincount(np.concatenate(types.pool.columns))
        models = types.pool.models[: 1 if types.is_exchangeable else None]
        self._fits = [
            self._fit_single_type(model, np.flatnonzero(user_counts[columns] == 1))
            for model, columns in zip(models, types.pool.columns, strict=False)
        ] * (len(types.pool.models) // len(models))

    @property
    def default_count(self) -> int:
        """Enough starts to split each type twice along each coefficient, up to a limit."""
        own_count = max(len(fit.own_indices) for fit in self._fits)
        return min(4 * own_count + 8, 40) * min(len(self._fits) - 1, 4)

    def build_collapsed_theta(self) -> Floats:
        """Return the fit with one type fewer, with a type repeated."""
        return self._split_type(len(self._fits) - 2, 0.0, 0.5)

    def generate_starts(self, count: int, rng: np.random.Generator) -> list[Floats]:
        """Return `count` thetas, the most promising first."""
        if not self._types.is_exchangeable:
            return [self._draw_types(rng, is_perturbed=index > 0) for index in range(count)]
        starts, whitening = [], self._fits[0].whitening
        for number in range(count):
            index, type_index = divmod(number, len(self._fits) - 1)
            variances, axes = self._score_dispersions[type_index]
            if not whitening.size or index % 4 == 0 < index:
                starts.append(self._draw_types(rng, is_perturbed=True))
                continue
            if index == 0:
                direction, spread, share = axes[:, -1], 2.0, 0.5
            elif index % 2:
                directions = self._axis_directions
                repeat, axis = divmod(index // 2, len(directions))
                direction, spread = directions[axis], _AXIS_SPREADS[repeat % len(_AXIS_SPREADS)]
                share = rng.uniform(0.2, 0.8) if repeat else 0.5
            else:  # the difference between the mean scores of a random partition
                direction = axes @ (np.sqrt(variances) * rng.normal(size=len(variances)))
                spread, share = _draw_spread(rng), rng.uniform(0.2, 0.8)
            direction = direction / np.linalg.norm(direction)
            # People who differ by more than their own errors need a wider spread.
            spread *= np.sqrt(max(variances @ (direction @ axes) ** 2, 1.0))
            starts.append(self._split_type(type_index, spread * whitening @ direction, share))
        return starts

    def _fit_single_type(self, model: Model, own_indices: Ints) -> _SingleTypeFit:
        theta = self._fit_theta(replace(self._problem, model=model))
        loss = model.build_loss(self._problem.demonstrations, "mle").center_features()
        evaluation, rank_analysis = loss.evaluate(theta), loss.analyze_rank()
        if model.tags.has_estimated_transitions:  # raises now, if the errors would after the search
            evaluation.compute_first_stage_errors(self.people.episodes.weights)
        factor, is_effective = rank_analysis.information_factor, ~rank_analysis.is_null_coordinate
        information = evaluation.information + _INFORMATION_FLOOR * factor.T @ factor
        own_indices = own_indices[is_effective[own_indices]]
        information = information[np.ix_(own_indices, own_indices)] / self.people.weights.sum()
        scales = np.sqrt(information.diagonal())[:, None]
        eigenvalues, axes = np.linalg.eigh(information / scales / scales.T)
        is_identified = eigenvalues > 1e-9
        whitening = axes[:, is_identified] / np.sqrt(eigenvalues[is_identified]) / scales
        return _SingleTypeFit(theta, own_indices, information, whitening)

    @cached_property
    def _parent(self) -> tuple[list[Floats], Floats, Floats]:
        """The fit with one type fewer: each type's theta, the logits, and the posteriors."""
        types, type_count = self._types, len(self._fits) - 1
        if type_count == 1:
            logits = np.zeros((1, types.share_columns.shape[1]))
            return [self._fits[0].theta], logits, np.ones((1, len(self.people)))
        model = types.with_type_count(type_count)
        parent = model.require_capability(LatentTypes)
        theta = self._fit_theta(replace(self._problem, model=model))
        probabilities = parent.compute_type_probabilities(self._problem.demonstrations, theta)
        return *parent.split_theta(theta), probabilities.posteriors

    @cached_property
    def _score_dispersions(self) -> list[tuple[Floats, Floats]]:
        """For each type of the parent, the eigenpairs of the variance of its whitened scores."""
        people, fit, dispersions = self.people, self._fits[0], []
        loss = self._types.pool.models[0].build_loss(people.episodes, "mle").center_features()
        for theta, posteriors in zip(self._parent[0], self._parent[2], strict=True):
            evaluation = loss.evaluate(theta).fix_first_stage()
            scores = evaluation.compute_scores(people.groups, with_information=False)[0]
            scores = scores[:, fit.own_indices] @ fit.whitening
            weights = people.weights * (posteriors + 1e-100)
            variances, axes = np.linalg.eigh((scores.T * weights) @ scores / weights.sum())
            dispersions.append((np.maximum(variances, 1e-6), axes))
        return dispersions

    @cached_property
    def _axis_directions(self) -> Floats:
        """(m, r): each coefficient's axis in whitened coordinates."""
        return self._fits[0].information @ self._fits[0].whitening

    def _split_type(self, index: int, difference: Floats | float, share: float) -> Floats:
        """Return the parent with a type split in two, the first with the fraction `share`."""
        thetas, logits, _ = self._parent
        change = np.zeros(len(thetas[index]))
        change[self._fits[0].own_indices] = difference
        thetas = [*thetas, thetas[index] - share * change]
        thetas[index] = thetas[index] + (1 - share) * change
        logits = np.vstack([logits, logits[index]])
        logits[[index, -1]] += np.log([[share], [1 - share]]) * self._types.is_share_constant
        return self._types.assemble_theta(thetas, logits)

    def _draw_types(self, rng: np.random.Generator, *, is_perturbed: bool) -> Floats:
        """Return random types around their one-type fits."""
        types, spread = self._types, _draw_spread(rng) / 2 * is_perturbed
        thetas = [fit.theta.copy() for fit in self._fits]
        for theta, fit in zip(thetas, self._fits, strict=True):
            rank = fit.whitening.shape[1]
            theta[fit.own_indices] += (
                spread * fit.whitening @ rng.normal(size=rank) / max(rank, 1) ** 0.5
            )
        logits = rng.normal(size=(len(thetas), 1)) * types.is_share_constant * is_perturbed
        theta = types.assemble_theta(thetas, logits)
        if is_perturbed:  # shared coefficients take one type's values, in place of the mean
            index = rng.integers(len(thetas))
            theta[types.pool.columns[index]] = thetas[index]
        return theta


def _draw_spread(rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(_RANDOM_SPREAD_RANGE))))
