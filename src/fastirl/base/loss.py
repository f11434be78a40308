"""The loss interface: a model bound to episodes, and its derivatives at one theta.

A loss is a total over the episodes, in nats, so the losses of pooled models add. Both classes are
closed: callers never test for a member, and every optional hook has a default here.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self, override

import numpy as np

from fastirl.base.type_probabilities import TypeProbabilities
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.numerics.null_space import compute_null_space_and_factor
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import FitError, InputError

Method = Literal["mle", "minmax"]
type CurvatureKind = Literal["hessian", "information"]

MAX_DENSE_PARAMETERS = 100
"""With more coefficients than this, Hessian-vector products are faster than a dense Hessian."""
MAX_LOW_LEVERAGE = 0.25
"""A group has low leverage if the trace of its share G of the information is below this."""
LEVERAGE_SERIES_TOLERANCE = 2e-9
"""The truncation error allowed in (1 - G)^-1 = 1 + G + G^2 + ... for a low-leverage group."""
_PROBE_STEP = 1e-4
"""The finite-difference step of the default rank analysis, in nats per decision."""


class LossInfo(NamedTuple):
    """Static facts about a loss, from which the solver sets its tolerances and strategy."""

    decision_count: float
    """The total weight of the decisions."""
    normalizer: float
    """Divides the total to give the mean loss that `penalty` is added to."""
    is_convex: bool = False
    """If false, the estimator may restart from other points."""
    hessian_cost: float = 1.0
    """The cost of one Hessian, in evaluations of the value and gradient."""
    is_matrix_free: bool = False
    """Whether the solver should use curvature operators in place of (d, d) matrices."""
    screening_threshold: float = np.inf
    """A minimum above this value, in nats, fits so poorly that it may be only local."""
    multistart_threshold: float = np.inf
    """At least `screening_threshold`: above it, sampling noise does not explain the poor fit."""
    allows_screening: bool = True
    """False if the start is the optimum of a convex submodel, and distant points are costly."""


@dataclass(frozen=True)
class RankAnalysis:
    """The directions of theta that the episodes can and cannot identify, known before fitting."""

    null_space: Floats
    """(d, k): directions that change the probability of no observed decision."""
    structural_null_space: Floats
    """(d, j): the part of `null_space` that changes no behavior from the observed first states."""
    information_factor: Floats
    """(d - k, d): R, where R.T @ R is the Fisher information under a baseline policy."""
    local_nullity: int = 0
    """The number of further zero-curvature directions, which exist at every theta but rotate."""
    feature_scales: Floats | None = None
    """(d,): the typical magnitude of each feature, in nats; positive."""

    @property
    def is_null_coordinate(self) -> Bools:
        """(d,): whether each coefficient is a null direction by itself."""
        is_axis = np.count_nonzero(self.null_space, axis=0) == 1
        return np.count_nonzero(self.null_space[:, is_axis], axis=1) > 0

    def get_feature_scales(self, decision_count: float) -> Floats:
        """Return `feature_scales` or, if absent, each feature's effect on one decision, (d,)."""
        if self.feature_scales is not None:
            return self.feature_scales
        effects = np.linalg.norm(self.information_factor, axis=0) / np.sqrt(decision_count)
        return np.where(self.is_null_coordinate | (effects == 0), 1.0, effects)


class FeasibilityCut(NamedTuple):
    """A half-space that separates a theta whose value is infinite from all finite-valued ones.

    A finite value at `theta + change` requires `violation + normal @ change < 0`.
    """

    normal: Floats
    """(d,): the gradient of the violation."""
    violation: float
    """The gain of the divergent cycle, in nats per step."""
    location: str
    """The cycle, in the user's labels."""
    message: str = ""
    """The cause and remedy if no theta is feasible, where the cause is not a cycle."""


class CurvatureOperator(NamedTuple):
    """A symmetric (d, d) matrix, represented by its products with vectors."""

    matvec: Callable[[Floats], Floats]
    diagonal: Floats
    """(d,): a non-negative approximation of the diagonal, used only for preconditioning."""
    partial_matvec: Callable[[Floats], Floats] | None = None
    """`matvec` for a subset of the terms of an information matrix, if that is much cheaper."""

    @classmethod
    def from_matrix(cls, matrix: Floats) -> Self:
        """Wrap a dense (d, d) matrix."""
        return cls(matrix.__matmul__, np.abs(matrix.diagonal()))


class FirstStageErrors(NamedTuple):
    """The first-order effects on a log-likelihood of the sampling error of estimated dynamics."""

    by_episode: Floats
    """(n,): that of each fitted episode's transitions, per unit of its weight."""
    independent: Floats
    """(m,): that of one standard deviation of each error that comes from other episodes."""


type GroupScores = tuple[Floats, Floats | None]
"""Each group's score, (G, d), and its Fisher information, (G, d, d), if that was requested."""


class Evaluation(ABC):
    """A loss at one theta. Each derivative is computed on first use and cached."""

    value: float
    """The loss in nats. If it is infinite, no other member may be used."""
    rounding_error: float
    """A bound on the floating-point error of `value`."""
    type_probabilities: TypeProbabilities | None = None
    """Those of each person, if the model has latent types."""

    @cached_property
    def gradient(self) -> Floats:
        """(d,): the first derivative of `value`."""
        return self.compute_gradient()

    @cached_property
    def hessian(self) -> Floats:
        """(d, d): the second derivative of `value`."""
        return self.compute_hessian()

    @cached_property
    def information(self) -> Floats:
        """(d, d): the Fisher information of the observed decisions; positive semidefinite."""
        return self.compute_information()

    @abstractmethod
    def compute_gradient(self) -> Floats:
        """Return `gradient`."""

    @abstractmethod
    def compute_hessian(self) -> Floats:
        """Return `hessian`."""

    def compute_information(self) -> Floats:
        """Return `information`. The default, the Hessian, is exact if transitions are certain."""
        return self.hessian

    @abstractmethod
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        """Return each group's share of minus the gradient and, optionally, of the information.

        Parameters
        ----------
        groups : Groups
            G sets of decisions. Their own weights replace those of the episodes.
        with_information : bool
            Whether to compute the second result.

        Returns
        -------
        scores : (G, d) array
            Includes each group's influence through any first-stage estimate.
        information : (G, d, d) array or None
        """

    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        """Return the log-likelihood of each group, (G,), in nats. Only for the method "mle".

        As in `compute_scores`, the groups' own weights replace those of the episodes. Segments
        are in episodes of positive weight. They are whole episodes, unless a discount is estimated.
        """
        raise InputError(
            "This model has no log-likelihood for each episode: its evaluation does not "
            "implement `compute_log_likelihoods`."
        )

    def compute_weighted_hessian(self, weights: Floats) -> Floats | None:
        """Return the Hessian, (d, d), with `weights`, (n,), in place of the episodes' own.

        Only for the method "mle". `weights` are not negative, and are 0 where the episodes' own
        are. None, the default, tells the caller to build and solve a reweighted loss.
        """
        return None

    def get_curvature_operator(self, kind: CurvatureKind) -> CurvatureOperator:
        """Return the Hessian or the information as an operator; by default, the dense matrix."""
        return CurvatureOperator.from_matrix(
            self.hessian if kind == "hessian" else self.information
        )

    def fix_first_stage(self) -> Evaluation:
        """Return this evaluation with scores that treat estimated transitions as known."""
        return self

    def compute_first_stage_variance(self) -> Floats:
        """Return the gradient's covariance, (d, d), from estimates based on other episodes."""
        return np.zeros((len(self.gradient),) * 2)

    def compute_first_stage_errors(self, weights: Floats) -> FirstStageErrors:
        """Return the errors of the log-likelihood under the episode `weights`, (n,)."""
        if self.fix_first_stage() is not self:
            raise InputError(
                "The errors of a Mixture cannot allow for this family's estimated dynamics. Build "
                "the model with the estimates given as known dynamics."
            )
        return FirstStageErrors(np.zeros(len(weights)), np.zeros(0))

    def sum_low_leverage_products(
        self, groups: Groups, multiplicities: Floats, shares: Floats, whitening: Floats
    ) -> tuple[Floats, Ints] | None:
        """Sum the outer products of leverage-corrected scores without a matrix for each group.

        A corrected score is c = (1 - G)^-1 (score + share * gradient), where G is the group's
        share of the information, in coordinates in which the information is the identity.

        Parameters
        ----------
        groups : Groups
        multiplicities, shares : (G,) arrays
            How many sampling units each group represents, and its fraction of all episodes.
        whitening : (d, k) array
            The basis of those coordinates.

        Returns
        -------
        tuple or None
            The (k, k) sum of multiplicity * c c' over low-leverage groups, and the indices of the
            other groups. None, the default, tells the caller to use `compute_scores`.
        """
        return None

    def with_partition(self, partition: Episodes) -> Evaluation:
        """Return this evaluation with scores for one partition of out-of-core episodes."""
        raise NotImplementedError(f"{type(self).__name__} does not support out-of-core episodes.")


class Loss(ABC):
    """A model bound to episodes under one method, as a function of d coefficients."""

    @property
    @abstractmethod
    def parameter_count(self) -> int:
        """The length d of theta."""

    @property
    @abstractmethod
    def info(self) -> LossInfo:
        """Static facts for the solver."""

    @abstractmethod
    def evaluate(self, theta: Floats) -> Evaluation:
        """Return the loss and its derivatives at `theta`, (d,)."""

    def compute_initial_theta(self) -> Floats:
        """Return the solver's starting point, (d,). Its value may be infinite."""
        return np.zeros(self.parameter_count)

    def analyze_rank(self) -> RankAnalysis:
        """Return the unidentified directions; by default, from the information at the start.

        The default costs d gradients, and needs a finite value at `compute_initial_theta`. Override
        it where the magnitudes of the features are known.
        """
        theta = self.compute_initial_theta()
        evaluation = self.evaluate(theta)
        is_effective = _find_effective_features(self, theta, evaluation)
        information = evaluation.information * np.outer(is_effective, is_effective)
        # The information of a rounded null direction is about 1e-16 of its terms: 1e-8 in norm.
        magnitudes = 1e3 * np.sqrt(np.abs(information.diagonal()))
        null_space, factor = compute_null_space_and_factor(
            information, magnitudes, lambda basis: basis.T @ information @ basis
        )
        return RankAnalysis(null_space, null_space, factor)

    def change_basis(self, basis: Floats) -> Loss:
        """Return this loss as a function of z, where theta = basis @ z and `basis` is (d, k).

        Override it to transform the features, which is faster and more accurate.
        """
        return AffineLoss(self, np.zeros(len(basis)), basis, np.zeros(basis.shape[1]))

    def center_features(self) -> Loss:
        """Return this loss without the feature offsets that do not affect behavior."""
        return self

    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        """Return the constraint that `theta`, (d,), violates. Called only at an infinite value."""
        raise FitError("The loss overflows at the initial theta. Rescale the features.")

    def add_barrier(self, weight: float) -> Loss | None:
        """Return this loss plus a barrier at the boundary of its domain; None if none is needed.

        `weight` is the weight of the barrier as a fraction of the data.
        """
        return None

    def propose_starts(self, loss_value: float) -> list[Floats]:
        """Return further starting points, if `loss_value` may be only a local minimum."""
        return []

    def get_feature_scales(self) -> Floats:
        """Return the typical magnitude of each feature, (d,), in nats."""
        return self.analyze_rank().get_feature_scales(self.info.decision_count)

    def get_baseline_curvature(self, seed: int) -> CurvatureOperator:
        """Return the information under a baseline policy, which `seed` may randomize."""
        factor = self.analyze_rank().information_factor
        return CurvatureOperator.from_matrix(factor.T @ factor)


def _find_effective_features(loss: Loss, theta: Floats, evaluation: Evaluation) -> Bools:
    """Return whether each feature's information at `theta` is more than rounding error, (d,).

    A constant feature cannot be told from a small one by magnitude. But its curvature is noise, so
    it disagrees with a finite difference of the gradient.
    """
    information, curvatures = evaluation.information.diagonal(), evaluation.hessian.diagonal()
    gradient, is_effective = evaluation.gradient, information > 0
    for index in np.flatnonzero(is_effective):
        step = np.zeros(len(theta))
        step[index] = _PROBE_STEP * np.sqrt(loss.info.decision_count / information[index])
        with np.errstate(all="ignore"):  # the step is very large for a constant feature
            probe = loss.evaluate(theta + step)
            change = probe.gradient[index] - gradient[index] if probe.value < np.inf else np.inf
        error = abs(change / step[index] - curvatures[index])
        is_effective[index] = error < 0.5 * information[index]
    return is_effective


@dataclass(frozen=True)
class AffineLoss(Loss):
    """The function z -> base_loss(origin + basis @ z) - linear_term @ z."""

    base_loss: Loss
    origin: Floats
    basis: Floats
    linear_term: Floats

    @property
    @override
    def parameter_count(self) -> int:
        return self.basis.shape[1]

    @property
    @override
    def info(self) -> LossInfo:
        return self.base_loss.info._replace(is_matrix_free=False)

    @override
    def evaluate(self, theta: Floats) -> Evaluation:
        base = self.base_loss.evaluate(self.origin + self.basis @ theta)
        return AffineEvaluation(self, theta, base)

    @override
    def compute_initial_theta(self) -> Floats:
        return np.linalg.lstsq(self.basis, self.base_loss.compute_initial_theta() - self.origin)[0]

    @override
    def analyze_rank(self) -> RankAnalysis:
        rebased = self.base_loss.change_basis(self.basis)
        return super().analyze_rank() if isinstance(rebased, AffineLoss) else rebased.analyze_rank()

    @override
    def change_basis(self, basis: Floats) -> AffineLoss:
        return AffineLoss(self.base_loss, self.origin, self.basis @ basis, self.linear_term @ basis)

    @override
    def find_feasibility_cut(self, theta: Floats) -> FeasibilityCut:
        cut = self.base_loss.find_feasibility_cut(self.origin + self.basis @ theta)
        return cut._replace(normal=cut.normal @ self.basis)

    @override
    def add_barrier(self, weight: float) -> Loss | None:
        barrier_loss = self.base_loss.add_barrier(weight)
        return barrier_loss and replace(self, base_loss=barrier_loss)


class AffineEvaluation(Evaluation):
    """An `AffineLoss` at z, given the evaluation of its base loss."""

    def __init__(self, loss: AffineLoss, z: Floats, base: Evaluation) -> None:
        self._basis, self._linear_term, self._base = loss.basis, loss.linear_term, base
        self.value = base.value - float(loss.linear_term @ z)
        self.rounding_error, self.type_probabilities = base.rounding_error, base.type_probabilities

    @override
    def compute_gradient(self) -> Floats:
        return self._base.gradient @ self._basis - self._linear_term

    @override
    def compute_hessian(self) -> Floats:
        return self._project_matrix(self._base.hessian)

    @override
    def compute_information(self) -> Floats:
        return self._project_matrix(self._base.information)

    @override
    def compute_scores(self, groups: Groups, *, with_information: bool) -> GroupScores:
        scores, information = self._base.compute_scores(groups, with_information=with_information)
        projected = None if information is None else self._project_matrix(information)
        return scores @ self._basis, projected

    @override
    def compute_log_likelihoods(self, groups: Groups) -> Floats:
        return self._base.compute_log_likelihoods(groups)

    @override
    def compute_weighted_hessian(self, weights: Floats) -> Floats | None:
        hessian = self._base.compute_weighted_hessian(weights)
        return None if hessian is None else self._project_matrix(hessian)

    @override
    def fix_first_stage(self) -> Evaluation:
        return self._with_base(self._base.fix_first_stage())

    @override
    def compute_first_stage_variance(self) -> Floats:
        return self._project_matrix(self._base.compute_first_stage_variance())

    @override
    def sum_low_leverage_products(
        self, groups: Groups, multiplicities: Floats, shares: Floats, whitening: Floats
    ) -> tuple[Floats, Ints] | None:
        whitening = self._basis @ whitening
        return self._base.sum_low_leverage_products(groups, multiplicities, shares, whitening)

    @override
    def with_partition(self, partition: Episodes) -> Evaluation:
        return self._with_base(self._base.with_partition(partition))

    def _with_base(self, base: Evaluation) -> Self:
        """Return this evaluation with the scores of `base`, which has the same derivatives."""
        if base is self._base:
            return self
        evaluation = copy.copy(self)
        evaluation._base = base
        return evaluation

    def _project_matrix(self, matrix: Floats) -> Floats:
        return self._basis.T @ matrix @ self._basis
