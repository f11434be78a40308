"""A loss that is the sum of the losses of its shards, in this process or on Dask workers.

With theta[c_i] the coefficients that shard i uses, loss(theta) = sum_i loss_i(theta[c_i]). The
class implements the closed `Loss` interface once over `RemoteValues.map`, so the executor knows no
method names.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from operator import attrgetter, methodcaller
from typing import NamedTuple, Self, override

import numpy as np

from fastirl.base.joint_rank import combine_rank_analyses
from fastirl.base.loss import (
    CurvatureKind,
    CurvatureOperator,
    Evaluation,
    FeasibilityCut,
    FirstStageErrors,
    GroupScores,
    Loss,
    LossInfo,
    Method,
    RankAnalysis,
)
from fastirl.base.model import Model, Partition
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.losses.executors import Executor, RemoteValues
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import prefix_errors

_MAX_CUT_COUNT = 50


def build_distributed_loss(
    executor: Executor, model: Model, episodes: Episodes, method: Method
) -> Loss:
    """Return the model's loss, with one shard on each worker if it can be partitioned."""
    worker_count = len(executor.list_workers())
    partition = model.partition_loss(episodes, worker_count) if worker_count else None
    if partition is None:
        return model.build_loss(episodes, method)
    return SumLoss(partition, len(model.names), len(episodes), method, executor)


class _CachedLoss:
    """One shard's loss with its latest results, since derivatives are requested one at a time."""

    def __init__(self, loss: Loss, name: str) -> None:
        self.loss, self.name = loss, name
        self._evaluation: tuple[bytes, Evaluation] | None = None
        self._curvature: tuple[object, CurvatureOperator] | None = None

    @classmethod
    def from_model(cls, model: Model, episodes: Episodes, method: Method, name: str) -> Self:
        with prefix_errors(name):
            return cls(model.build_loss(episodes, method), name)

    def transform_loss(self, function: Callable[[Loss], Loss | None]) -> _CachedLoss:
        loss = function(self.loss) or self.loss
        return self if loss is self.loss else _CachedLoss(loss, self.name)

    @cached_property
    def rank_analysis(self) -> RankAnalysis:
        with prefix_errors(self.name):
            return self.loss.analyze_rank()

    def evaluate(self, theta: Floats) -> Evaluation:
        key, cached = theta.tobytes(), self._evaluation
        if cached is None or cached[0] != key:
            self._evaluation = cached = None  # two solutions at once would double the memory
            self._evaluation = cached = key, self.loss.evaluate(theta)
        return cached[1]

    def get_curvature(self, theta: Floats, kind: CurvatureKind | int) -> CurvatureOperator:
        """Return a curvature at `theta` or, if `kind` is a seed, the baseline information."""
        key, cached = (theta.tobytes(), kind), self._curvature
        if cached is None or cached[0] != key:
            if isinstance(kind, int):
                operator = self.loss.get_baseline_curvature(kind)
            else:
                operator = self.evaluate(theta).get_curvature_operator(kind)
            self._curvature = cached = key, operator
        return cached[1]


class ShardValue(NamedTuple):
    value: float
    rounding_error: float
    gradient: Floats | None


def _evaluate_shard(shard: _CachedLoss, theta: Floats, with_gradient: bool) -> ShardValue:
    evaluation = shard.evaluate(theta)
    if not evaluation.value < math.inf:
        return ShardValue(math.inf, 0.0, None)
    gradient = evaluation.gradient if with_gradient else None
    return ShardValue(evaluation.value, evaluation.rounding_error, gradient)


def _apply_to_evaluation(
    shard: _CachedLoss, theta: Floats, function: Callable[[Evaluation], Floats]
) -> Floats:
    return function(shard.evaluate(theta))


def _compute_shard_scores(
    shard: _CachedLoss, theta: Floats, groups: Groups, with_information: bool, is_fixed: bool
) -> GroupScores:
    evaluation = shard.evaluate(theta).fix_first_stage() if is_fixed else shard.evaluate(theta)
    return evaluation.compute_scores(groups, with_information=with_information)


def _compute_shard_log_likelihoods(shard: _CachedLoss, theta: Floats, groups: Groups) -> Floats:
    return shard.evaluate(theta).compute_log_likelihoods(groups)


class SumLoss(Loss):
    """The sum of the losses of a partition's shards.

    Parameters
    ----------
    partition : Partition
    parameter_count, episode_count : int
        The sizes of the whole problem.
    method : "mle" or "minmax"
    executor : Executor
        Where the shards are built and evaluated.
    """

    def __init__(
        self,
        partition: Partition,
        parameter_count: int,
        episode_count: int,
        method: Method,
        executor: Executor,
    ) -> None:
        shards, self._initial_theta = partition
        self._parameter_count = parameter_count
        self.columns = [shard.columns for shard in shards]
        self.episode_maps = [
            (shard.global_indices, shard.local_indices, len(shard.episodes)) for shard in shards
        ]
        # Each episode's shard, or -1 if its weight is 0, and its index in that shard.
        self.shard_indices, self.local_indices = np.full((2, episode_count), -1)
        for index, shard in enumerate(shards):
            self.shard_indices[shard.global_indices] = index
            self.local_indices[shard.global_indices] = shard.local_indices
        arguments = [(shard.model, shard.episodes, method, shard.name) for shard in shards]
        self.shards = RemoteValues(executor, _CachedLoss.from_model, arguments)
        facts = self._map_shards(
            lambda shard: (shard.loss.info, shard.loss.add_barrier(1.0) is not None)
        )
        infos, self._needs_barrier = [info for info, _ in facts], any(flag for _, flag in facts)
        thresholds = [info.screening_threshold for info in infos]
        screening_threshold = math.fsum(thresholds)
        if min(thresholds) < screening_threshold == math.inf:
            screening_threshold = -math.inf  # the total does not show how well that shard fits
        self._info = LossInfo(
            math.fsum(info.decision_count for info in infos),
            math.fsum(info.normalizer for info in infos),
            all(info.is_convex for info in infos),
            max(info.hessian_cost for info in infos),
            # The barrier path needs dense steps.
            any(info.is_matrix_free for info in infos) and not self._needs_barrier,
            screening_threshold,
            math.fsum(info.multistart_threshold for info in infos),
            any(info.allows_screening for info in infos),
        )

    @property
    @override
    def parameter_count(self) -> int:
        return self._parameter_count

    @property
    @override
    def info(self) -> LossInfo:
        return self._info

    @override
    def evaluate(self, theta: Floats) -> SumEvaluation:
        # A round trip to the workers costs more than a gradient that is never used.
        parts = self.map_at_theta(_evaluate_shard, theta, self.shards.is_remote)
        return SumEvaluation(self, theta, parts)

    @override
    def compute_initial_theta(self) -> Floats:
        """Return the mean of the shards' starting points, weighted by their information."""
        if self._initial_theta is not None:
            return self._initial_theta
        starts = self._map_shards(lambda shard: shard.loss.compute_initial_theta())
        if not any(start.any() for start in starts):
            return np.zeros(self.parameter_count)
        factors = self._map_shards(lambda shard: shard.rank_analysis.information_factor)
        grams = [factor.T @ factor for factor in factors]
        gram = self.sum_arrays(grams)
        target = self.sum_arrays(list(map(np.matmul, grams, starts, strict=True)))
        scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
        return np.linalg.lstsq(gram / np.outer(scales, scales), target / scales, 1e-10)[0] / scales

    @override
    def analyze_rank(self) -> RankAnalysis:
        parts = self._map_shards(lambda shard: shard.rank_analysis)
        analysis = combine_rank_analyses(parts, self.columns, self.parameter_count)
        if not any(part.local_nullity for part in parts):
            return analysis
        return replace(
            analysis, local_nullity=self._compute_local_nullity(analysis.information_factor)
        )

    @override
    def change_basis(self, basis: Floats) -> SumLoss:
        other, jobs = copy.copy(self), []
        other._parameter_count, other.columns, other._initial_theta = basis.shape[1], [], None
        for index, columns in enumerate(self.columns):
            is_used = np.count_nonzero(basis[columns], axis=0) > 0
            is_used[:1] |= not is_used.any()  # a loss needs at least one feature, even if zero
            other.columns.append(np.flatnonzero(is_used))
            block = basis[np.ix_(columns, is_used)]
            jobs.append((index, (methodcaller("change_basis", block),)))
        other.shards = self.shards.derive_values(_CachedLoss.transform_loss, jobs)
        return other

    @override
    def center_features(self) -> SumLoss:
        return self._transform_shards(methodcaller("center_features"))

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        index = [part.value for part in self.evaluate(theta).parts].index(math.inf)
        columns, normal = self.columns[index], np.zeros(self.parameter_count)
        ((cut, name),) = self.shards.map(
            lambda shard, theta: (shard.loss.find_feasibility_cut(theta), shard.name),
            [(index, (theta[columns],))],
        )
        normal[columns] = cut.normal
        return cut._replace(normal=normal, location=cut.location + (name and f" in {name}"))

    @override
    def add_barrier(self, weight: float) -> SumLoss | None:
        if not self._needs_barrier:
            return None
        return self._transform_shards(methodcaller("add_barrier", weight))

    @override
    def get_feature_scales(self) -> Floats:
        scales = np.zeros(self.parameter_count)
        parts = self._map_shards(lambda shard: shard.loss.get_feature_scales())
        for part, columns in zip(parts, self.columns, strict=True):
            scales[columns] = np.maximum(scales[columns], part)
        return scales

    @override
    def get_baseline_curvature(self, seed: int) -> CurvatureOperator:
        return self.sum_curvatures(np.zeros(self.parameter_count), seed)

    def map_at_theta[T](
        self, function: Callable[..., T], theta: Floats, *arguments: object
    ) -> list[T]:
        """Return `function(shard, its coefficients, *arguments)` for each shard."""
        jobs = [(index, (theta[columns], *arguments)) for index, columns in enumerate(self.columns)]
        return self.shards.map(function, jobs)

    def sum_arrays(self, parts: Sequence[Floats]) -> Floats:
        """Return the sum of the shards' vectors or matrices, each in its own columns."""
        total = np.zeros((self.parameter_count,) * parts[0].ndim)
        for part, columns in zip(parts, self.columns, strict=True):
            total[columns if part.ndim == 1 else (columns[:, None], columns)] += part
        return total

    def sum_curvatures(self, theta: Floats, kind: CurvatureKind | int) -> CurvatureOperator:
        """Return the sum of the shards' `_CachedLoss.get_curvature` operators."""

        def multiply_vector(vector: Floats) -> Floats:
            products = self.shards.map(
                lambda shard, theta, vector: shard.get_curvature(theta, kind).matvec(vector),
                [(i, (theta[columns], vector[columns])) for i, columns in enumerate(self.columns)],
            )
            return self.sum_arrays(products)

        diagonals = self.map_at_theta(
            lambda shard, theta: shard.get_curvature(theta, kind).diagonal, theta
        )
        return CurvatureOperator(multiply_vector, self.sum_arrays(diagonals))

    def _map_shards[T](self, function: Callable[[_CachedLoss], T]) -> list[T]:
        return self.shards.map(function, [(index, ()) for index in range(len(self.columns))])

    def _transform_shards(self, function: Callable[[Loss], Loss | None]) -> SumLoss:
        """`function` is kept to rebuild the shards, so it must be picklable: not a lambda."""
        other, jobs = copy.copy(self), [(index, (function,)) for index in range(len(self.columns))]
        other.shards = self.shards.derive_values(_CachedLoss.transform_loss, jobs)
        return other

    def _compute_local_nullity(self, factor: Floats) -> int:
        """Count the zero-curvature directions of the sum at a random feasible theta."""
        scales = np.linalg.norm(factor, axis=0)
        scales[scales == 0] = 1.0
        whitening = np.linalg.pinv(factor / scales) / scales[:, None]
        basis = whitening * math.sqrt(self.info.decision_count / max(len(factor), 1))
        perturbation = np.random.default_rng(0).uniform(-0.5, 0.5, len(factor))
        theta = self.compute_initial_theta() + basis @ perturbation
        for _ in range(_MAX_CUT_COUNT):
            if (evaluation := self.evaluate(theta)).value < math.inf:
                eigenvalues = np.linalg.eigvalsh(whitening.T @ evaluation.information @ whitening)
                return int((eigenvalues < 1e-9).sum())
            cut = self.find_feasibility_cut(theta)
            if not (normal := cut.normal @ basis).any():
                break
            theta = theta - basis @ normal * (cut.violation + 0.1) / (normal @ normal)
        return 0  # the solver will report that no theta is feasible


class SumEvaluation(Evaluation):
    """A `SumLoss` at one theta."""

    def __init__(
        self,
        loss: SumLoss,
        theta: Floats,
        parts: list[ShardValue],
        *,
        is_first_stage_fixed: bool = False,
    ) -> None:
        self._loss, self._theta, self.parts = loss, theta, parts
        self._is_first_stage_fixed = is_first_stage_fixed
        self.value = math.fsum(part.value for part in parts)
        self.rounding_error = math.fsum(part.rounding_error for part in parts)

    @override
    def compute_gradient(self) -> Floats:
        gradients = [part.gradient for part in self.parts if part.gradient is not None]
        if len(gradients) == len(self.parts):
            return self._loss.sum_arrays(gradients)
        return self._sum_shards(attrgetter("gradient"))

    @override
    def compute_hessian(self) -> Floats:
        return self._sum_shards(attrgetter("hessian"))

    @override
    def compute_information(self) -> Floats:
        return self._sum_shards(attrgetter("information"))

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        loss, group_count = self._loss, len(groups.offsets) - 1
        shape = group_count, loss.parameter_count
        scores = np.zeros(shape)
        information = np.zeros((*shape, shape[1])) if with_information else None
        parts = list(_split_groups(groups, loss.shard_indices, loss.local_indices))
        options = with_information, self._is_first_stage_fixed
        results = loss.shards.map(
            _compute_shard_scores,
            [(i, (self._theta[loss.columns[i]], subset, *options)) for i, _, subset in parts],
        )
        for (index, rows, _), (part_scores, part_information) in zip(parts, results, strict=True):
            _add_rows(scores, rows, loss.columns[index], part_scores)
            if information is not None and part_information is not None:
                _add_rows(information, rows, loss.columns[index], part_information)
        return scores, information

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        loss, totals = self._loss, np.zeros(len(groups.offsets) - 1)
        parts = list(_split_groups(groups, loss.shard_indices, loss.local_indices))
        results = loss.shards.map(
            _compute_shard_log_likelihoods,
            [(i, (self._theta[loss.columns[i]], subset)) for i, _, subset in parts],
        )
        for (_, rows, _), values in zip(parts, results, strict=True):
            totals[rows] += values
        return totals

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats | None:
        results = self._map_weighted_shards("compute_weighted_hessian", weights)
        parts = [part for part in results if part is not None]
        return self._loss.sum_arrays(parts) if len(parts) == len(results) else None

    @override
    def compute_first_stage_errors(self, weights: Floats) -> FirstStageErrors:
        loss, by_episode = self._loss, np.zeros(len(weights))
        if self._is_first_stage_fixed:
            return FirstStageErrors(by_episode, np.zeros(0))
        parts = self._map_weighted_shards("compute_first_stage_errors", weights)
        for part, (indices, local_indices, _) in zip(parts, loss.episode_maps, strict=True):
            by_episode[indices] = part.by_episode[local_indices]
        return FirstStageErrors(by_episode, np.concatenate([part.independent for part in parts]))

    @override
    def get_curvature_operator(self, kind: CurvatureKind) -> CurvatureOperator:
        if not self._loss.info.is_matrix_free:
            return super().get_curvature_operator(kind)
        return self._loss.sum_curvatures(self._theta, kind)

    @override
    def fix_first_stage(self) -> SumEvaluation:
        return SumEvaluation(self._loss, self._theta, self.parts, is_first_stage_fixed=True)

    @override
    def compute_first_stage_variance(self) -> Floats:
        if self._is_first_stage_fixed:
            return super().compute_first_stage_variance()
        return self._sum_shards(methodcaller("compute_first_stage_variance"))

    def _map_weighted_shards(self, method: str, weights: Floats) -> list:
        """Call a method of each shard's evaluation with its part of the episode `weights`."""
        loss, jobs = self._loss, []
        for index, (indices, local_indices, count) in enumerate(loss.episode_maps):
            shard_weights = np.zeros(count)
            shard_weights[local_indices] = weights[indices]
            theta = self._theta[loss.columns[index]]
            jobs.append((index, (theta, methodcaller(method, shard_weights))))
        return loss.shards.map(_apply_to_evaluation, jobs)

    def _sum_shards(self, function: Callable[[Evaluation], Floats]) -> Floats:
        parts = self._loss.map_at_theta(_apply_to_evaluation, self._theta, function)
        return self._loss.sum_arrays(parts)


def _split_groups(
    groups: Groups, shard_indices: Ints, local_indices: Ints
) -> Iterator[tuple[int, Ints, Groups]]:
    """Yield each shard that has segments, the indices of their groups, and those segments."""
    shard = shard_indices[groups.segment_episodes]
    order = np.argsort(shard, kind="stable")[np.count_nonzero(shard < 0) :]
    group = np.repeat(np.arange(len(groups.offsets) - 1), np.diff(groups.offsets))[order]
    shard = shard[order]
    starts = np.flatnonzero(np.diff(shard, prepend=-1) | np.diff(group, prepend=-1))
    segments = (
        groups.segment_starts[order],
        groups.segment_stops[order],
        groups.segment_weights[order],
    )
    subgroups = Groups(
        np.append(starts, len(order)), local_indices[groups.segment_episodes[order]], *segments
    )
    shard, group = shard[starts], group[starts]
    for start, stop in pairwise(np.flatnonzero(np.diff(shard, prepend=-1, append=-1)).tolist()):
        yield int(shard[start]), group[start:stop], subgroups.slice_groups(start, stop)


def _add_rows(table: Floats, rows: Ints, columns: Ints, values: Floats) -> None:
    """Add `values` to distinct rows, by slicing if they are consecutive and have every column."""
    if len(columns) < table.shape[1] or (columns[1:] < columns[:-1]).any():
        table[np.ix_(rows, *[columns] * (table.ndim - 1))] += values
    elif rows[-1] - rows[0] + 1 == len(rows):
        table[rows[0] : rows[-1] + 1] += values
    else:
        table[rows] += values
