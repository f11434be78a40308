"""The loss of a model with traits: the sum of the tabular losses of its batches.

Memory would be dominated by the batches' (T, m) counts and (T, m, A) policies. So in a large
problem the counts are stored by their nonzero entries, and each policy is discarded after use.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, override

import numpy as np
from scipy import sparse

from fastirl.base.loss import (
    Evaluation,
    FeasibilityCut,
    GroupScores,
    Loss,
    LossInfo,
    Method,
    RankAnalysis,
)
from fastirl.base.model import Model, Partition, Shard
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.losses.executors import Executor
from fastirl.losses.sum import ShardValue, SumEvaluation, SumLoss
from fastirl.models.tabular import binding
from fastirl.models.tabular.fitting.loss import TabularEvaluation, TabularLoss
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.influence import (
    EstimatedTabularEvaluation,
    EstimatedTabularLoss,
    FirstStageEvaluation,
)
from fastirl.models.tabular.traits.batches import Batch, split_episodes
from fastirl.models.tabular.traits.spec import (
    TraitSpec,
    check_individual_episodes,
)
from fastirl.utils.arrays import Floats, Ints

# The policies of all batches are kept if they have at most this many entries: 16 MiB.
_MAX_KEPT_POLICY_SIZE = 1 << 21
_COUNT_TABLES = ("state_action_counts", "state_counts", "value_weights")


def build_trait_loss(spec: TraitSpec, episodes: Episodes, method: Method) -> SumLoss:
    """Return the loss of `episodes`, which carry their traits as covariates."""
    partition, template_loss = _partition_episodes(spec, episodes, method)
    loss = _TraitLoss(partition, len(spec.template.names), len(episodes), method, Executor())
    if isinstance(template_loss, EstimatedTabularLoss):
        loss.template_loss = template_loss
    return loss


def _partition_episodes(
    spec: TraitSpec, episodes: Episodes, method: Method
) -> tuple[Partition, TabularLoss]:
    """Return a shard for each batch, and the template's loss, which validates the episodes."""
    check_individual_episodes(episodes)
    template, columns = spec.template, np.arange(len(spec.template.names))
    template_loss = binding.build_loss(template, episodes, method)
    # Min-Max compares each group's first states with the start.
    with_start = method == "minmax" and template.start is not None
    _, parts = split_episodes(spec, episodes, template_loss.episodes, with_start=with_start)
    is_large = (
        sum(math.prod(batch.dynamics.space.shape) for batch, _, _ in parts) > _MAX_KEPT_POLICY_SIZE
    )
    frequencies = None if template.first_stage is None else template.first_stage.frequencies
    shards = [
        Shard(
            _BatchModel(batch, frequencies, is_large),
            subset,
            columns,
            indices,
            np.arange(len(indices)),
        )
        for batch, subset, indices in parts
    ]
    return Partition(shards, np.zeros(len(columns))), template_loss


@dataclass(eq=False)
class _BatchModel(Model):
    """A batch as the model of a shard."""

    batch: Batch
    frequencies: TransitionFrequencies | None
    is_large: bool

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> _BatchLoss:
        spec, frequencies = self.batch.build_spec(), self.frequencies
        batch = self.batch if self.is_large else None
        arguments = spec.dynamics, spec.features, spec.feature_offsets, spec.start, episodes, method
        if frequencies is None:
            return _BatchLoss.from_loss(TabularLoss(*arguments), None, batch)
        # A copy of each term of the frequencies for each copy of its transition.
        indices = frequencies.data_indices
        cells = np.ones(len(indices)), (indices, np.arange(len(indices)))
        shape = max(indices.max(initial=0), self.batch.entries.max(initial=0)) + 1, len(indices)
        copies = sparse.csr_array(cells, shape)[self.batch.entries].tocoo()
        loss = EstimatedTabularLoss(
            *arguments,
            frequencies=replace(
                frequencies,
                data_indices=copies.row,
                arrival_feature_values=frequencies.arrival_feature_values[copies.col],
            ),
            first_stage_episodes=episodes,
            overlapping_episodes=None,  # `_EstimatedTraitEvaluation` adds the influence
        )
        terms = partial(np.bincount, copies.col, minlength=len(indices))
        return _BatchLoss.from_loss(loss, terms, batch)

    @override
    def solve(self, theta: object) -> None:
        raise NotImplementedError("A batch is solved only through its loss.")

    @override
    def format_description(self) -> str:
        return "A batch of trait values"


class _SparseTable(NamedTuple):
    shape: tuple[int, ...]
    indices: Ints
    values: Floats


@dataclass(frozen=True, eq=False)
class _BatchLoss(Loss):
    """A batch's loss. If `tables` has any, they replace those attributes of `stored_loss`."""

    stored_loss: TabularLoss
    tables: dict[str, _SparseTable]
    sum_terms: Callable[[Floats], Floats] | None
    """Sums values for the batch's terms of the frequencies over the copies of each term."""
    stored_info: LossInfo
    batch: Batch | None
    """If present, it builds the features, which `stored_loss` then lacks."""

    @classmethod
    def from_loss(
        cls, loss: TabularLoss, sum_terms: Callable[[Floats], Floats] | None, batch: Batch | None
    ) -> Self:
        """Wrap `loss`; given its `batch`, without the dense tables and the features."""
        tables, info = {}, loss.info._replace(is_matrix_free=False)
        for name in _COUNT_TABLES if batch else ():
            if isinstance(table := getattr(loss, name), np.ndarray):
                indices = np.flatnonzero(table != 0)
                tables[name] = _SparseTable(table.shape, indices, table.ravel()[indices])
        info = info._replace(hessian_cost=0.0) if tables else info
        return cls(loss, tables, sum_terms, info, batch)._store_loss(loss, batch)

    @property
    @override
    def parameter_count(self) -> int:
        return len(self.stored_loss.observed_feature_totals)

    @property
    @override
    def info(self) -> LossInfo:
        return self.stored_info

    def expand_loss(self) -> TabularLoss:
        """Return the tabular loss with its dense tables."""
        loss = copy.copy(self.stored_loss)
        for name, (shape, indices, values) in self.tables.items():
            setattr(loss, name, table := np.zeros(shape))
            table.ravel()[indices] = values
        if self.batch is not None:
            loss.features = self.batch.build_features()
        return loss

    @override
    def evaluate(self, theta: Floats) -> _BatchEvaluation:
        return _BatchEvaluation(self, theta)

    @override
    def analyze_rank(self) -> RankAnalysis:
        return self.expand_loss().analyze_rank()

    @override
    def change_basis(self, basis: Floats) -> Self:
        return self._store_loss(self.expand_loss().change_basis(basis), None)

    @override
    def center_features(self) -> Self:
        loss = self.expand_loss()
        centered = loss.center_features()
        return self if centered is loss else self._store_loss(centered, None)

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        return self.expand_loss().find_feasibility_cut(theta)

    def _store_loss(self, loss: TabularLoss, batch: Batch | None) -> Self:
        for name in [*self.tables, *["features"] * (batch is not None)]:
            delattr(loss, name)
        return replace(self, stored_loss=loss, batch=batch)


class _BatchEvaluation(Evaluation):
    """A batch at one theta. In a large problem, it is solved again for each later request."""

    def __init__(self, loss: _BatchLoss, theta: Floats) -> None:
        self.loss, self.theta, self._kept = loss, theta, None
        solved = self.solve()
        self.value, self.rounding_error = solved.value, solved.rounding_error
        if not loss.tables:
            self._kept = solved
        elif self.value < np.inf:
            self.gradient, self.hessian = solved.gradient, solved.hessian
            self.information = solved.information

    def solve(self) -> TabularEvaluation:
        """Return the tabular evaluation, which holds the policy."""
        return self._kept or self.loss.expand_loss().evaluate(self.theta)

    @override
    def compute_gradient(self) -> Floats:
        return self.solve().gradient

    @override
    def compute_hessian(self) -> Floats:
        return self.solve().hessian

    @override
    def compute_information(self) -> Floats:
        return self.solve().information

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        return self.solve().compute_scores(groups, with_information=with_information)

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        return self.solve().compute_log_likelihoods(groups)

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats:
        return self.solve().compute_weighted_hessian(weights)

    def compute_gradient_sensitivities(self) -> Floats:
        """Return the gradient's derivatives in the terms of the template's frequencies."""
        solved, sum_terms = self.solve(), self.loss.sum_terms
        assert isinstance(solved, EstimatedTabularEvaluation) and sum_terms
        return np.array([*map(sum_terms, solved.iter_gradient_sensitivities())])

    def compute_value_sensitivity(self, weights: Floats) -> Floats:
        """Return those of the loss under the episode `weights`."""
        solved, sum_terms = self.solve(), self.loss.sum_terms
        assert isinstance(solved, EstimatedTabularEvaluation) and sum_terms
        return sum_terms(solved.compute_value_sensitivity(weights))


class _TraitLoss(SumLoss):
    """The sum over batches, whose transitions are copies of the template's."""

    template_loss: EstimatedTabularLoss | None = None
    """Present if the transitions are estimated."""

    @property
    @override
    def info(self) -> LossInfo:
        # As in one tabular model of this size, frequencies are too sparse to show a poor fit.
        info = super().info
        if info.multistart_threshold < np.inf:
            return info
        return info._replace(screening_threshold=np.inf)

    @override
    def evaluate(self, theta: Floats) -> SumEvaluation:
        evaluation = super().evaluate(theta)
        if self.template_loss is None:
            return evaluation
        return _EstimatedTraitEvaluation(self, self.template_loss, theta, evaluation.parts)


class _EstimatedTraitEvaluation(FirstStageEvaluation, SumEvaluation):
    """An episode's transitions influence every batch, so the sensitivities are summed first."""

    def __init__(
        self,
        loss: _TraitLoss,
        template_loss: EstimatedTabularLoss,
        theta: Floats,
        parts: list[ShardValue],
    ) -> None:
        SumEvaluation.__init__(self, loss, theta, parts)
        self.estimated_loss, self.theta = template_loss, theta

    @override
    def iter_gradient_sensitivities(self) -> Iterator[Floats]:
        loss = self._loss
        total = np.zeros((len(self.theta), len(self.estimated_loss.frequencies.data_indices)))
        parts = loss.map_at_theta(
            lambda shard, theta: shard.evaluate(theta).compute_gradient_sensitivities(), self.theta
        )
        for part, columns in zip(parts, loss.columns, strict=True):
            total[columns] += part
        return iter(total)

    @override
    def compute_value_sensitivity(self, weights: Floats) -> Floats:
        return np.sum(self._map_weighted_shards("compute_value_sensitivity", weights), axis=0)
