"""The capabilities of a linear-quadratic model whose dynamics are estimated from episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np
from scipy import sparse

from fastirl.base.error_sources import CountPerturbation, FirstStage
from fastirl.base.loss import Method
from fastirl.base.model import Model
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.models.linear_quadratic.loss import EstimatedQuadraticEvaluation, build_loss
from fastirl.models.linear_quadratic.regression import DynamicsEstimate
from fastirl.models.linear_quadratic.spec import QuadraticSpec
from fastirl.utils.arrays import Floats


@dataclass(frozen=True)
class QuadraticFirstStage(FirstStage, CountPerturbation):
    """The "counts" of `CountPerturbation` are the entries of the perturbation in `regression`."""

    model: Model
    spec: QuadraticSpec
    estimate: DynamicsEstimate
    build_model: Callable[[DynamicsEstimate, Floats | None], Model]
    """Returns `model` with the dynamics of an estimate, after any perturbation."""

    @property
    @override
    def first_stage_episodes(self) -> list[Episodes]:
        return [self.estimate.episodes]

    @override
    def reestimate_dynamics(self, episodes: Episodes) -> Model:
        if not self.estimate.has_same_sequences(episodes):
            return self.model
        return self.build_model(DynamicsEstimate.from_episodes(episodes), None)

    @override
    def make_count_perturbation(self, fitted: Model) -> Callable[[Floats], Model]:
        stage = fitted.get_capability(FirstStage)
        if isinstance(stage, QuadraticFirstStage) and self.estimate.is_same_sample(
            stage.estimate.episodes
        ):
            return lambda perturbation: self.build_model(stage.estimate, perturbation)
        return lambda _: self.model

    @override
    def compute_count_scores(
        self,
        episodes: Episodes,
        method: Method,
        theta: Floats,
        groups: Groups,
        multiplicities: Floats,
        shares: Floats,
    ) -> tuple[Floats, sparse.csr_array]:
        evaluation = build_loss(self.spec, episodes, method).evaluate(theta)
        assert isinstance(evaluation, EstimatedQuadraticEvaluation)
        sensitivity = evaluation.sensitivity
        if not sensitivity.is_same_sample:
            scores, perturbations = sensitivity.compute_independent_errors()
            return scores, sparse.csr_array(perturbations)
        scores = evaluation.compute_scores(groups, with_information=False)[0]
        scales = np.sqrt(multiplicities)[:, None]
        return (
            scales * (scores + shares[:, None] * evaluation.gradient),
            sparse.csr_array(scales * sensitivity.influence.sum_perturbations(groups)),
        )
