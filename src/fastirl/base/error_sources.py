"""Capabilities for the errors that a model adds to sampling error, each with its rule for pools.

The sources are first-stage estimates of the dynamics, Monte Carlo draws, and discretization.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self, override

import numpy as np
from scipy import sparse

from fastirl.base.diagnostics import join_member_notes
from fastirl.base.loss import Method
from fastirl.base.model import Capability, Members, Model
from fastirl.data.episodes import Episodes
from fastirl.data.groups import Groups
from fastirl.utils.arrays import Floats


class FirstStage(Capability):
    """Dynamics that were estimated from episodes, which resampling must estimate again."""

    @property
    @abstractmethod
    def first_stage_episodes(self) -> list[Episodes]:
        """The samples from which the dynamics were estimated."""

    @abstractmethod
    def reestimate_dynamics(self, episodes: Episodes) -> Model:
        """Return the model for its own episodes under new weights; for any others, itself."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledFirstStage(members)


@dataclass(frozen=True)
class _PooledFirstStage(FirstStage):
    members: Members[FirstStage]

    @property
    @override
    def first_stage_episodes(self) -> list[Episodes]:
        stages = self.members.capabilities.values()
        return [episodes for stage in stages for episodes in stage.first_stage_episodes]

    @override
    def reestimate_dynamics(self, episodes: Episodes) -> Model:
        models = self.members.map_shards(
            episodes, lambda member, shard: member.reestimate_dynamics(shard.episodes)
        )
        return self.members.replace_models(models)


def reestimate_dynamics(model: Model, episodes: Episodes) -> Model:
    """Return `model` for reweighted episodes, with any first stage estimated again."""
    first_stage = model.get_capability(FirstStage)
    return model if first_stage is None else first_stage.reestimate_dynamics(episodes)


class NoiseProbing(Capability):
    """Estimated dynamics with so many parameters that their noise can attenuate theta."""

    @property
    @abstractmethod
    def is_noise_negligible(self) -> bool:
        """Whether the sample alone shows that the attenuation needs no measurement."""

    @abstractmethod
    def iter_alternative_models(self, episodes: Episodes, theta: Floats) -> Iterator[Model]:
        """Yield a few models that differ where the dynamics were observed too rarely to probe.

        Parameters
        ----------
        episodes : Episodes
            The fitted episodes, whose choices limit the alternatives.
        theta : (d,) array
            The estimate, at which the alternatives should be extreme.
        """

    @abstractmethod
    def iter_perturbed_models(self, probe_count: int, scale: float) -> Iterator[Model]:
        """Yield models whose dynamics are perturbed like the sampling error of the estimate.

        Parameters
        ----------
        probe_count : int
            The number of models: a power of 2.
        scale : float
            The size of the perturbations, in standard errors.

        Returns
        -------
        iterator of Model
            The perturbations sum to exactly 0, and their covariance approximates `scale**2` times
            that of the estimate.
        """

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledNoiseProbing(members)


@dataclass(frozen=True)
class _PooledNoiseProbing(NoiseProbing):
    members: Members[NoiseProbing]

    @property
    @override
    def is_noise_negligible(self) -> bool:
        return all(stage.is_noise_negligible for stage in self.members.capabilities.values())

    @override
    def iter_alternative_models(self, episodes: Episodes, theta: Floats) -> Iterator[Model]:
        alternatives = self.members.map_shards(
            episodes,
            lambda stage, shard: stage.iter_alternative_models(
                shard.episodes, theta[shard.columns]
            ),
        )
        for index, models in alternatives.items():
            for model in models:
                yield self.members.replace_models({index: model})

    @override
    def iter_perturbed_models(self, probe_count: int, scale: float) -> Iterator[Model]:
        stages = self.members.capabilities
        iterators = [stage.iter_perturbed_models(probe_count, scale) for stage in stages.values()]
        for models in zip(*iterators, strict=True):
            yield self.members.replace_models(dict(zip(stages, models, strict=True)))


class CountPerturbation(Capability):
    """Propagates the error of m estimated transition counts to predictions. Not poolable."""

    @abstractmethod
    def make_count_perturbation(self, fitted: Model) -> Callable[[Floats], Model]:
        """Return a map from a change, (m,), in the counts of `fitted` to this model after it."""

    @abstractmethod
    def compute_count_scores(
        self,
        episodes: Episodes,
        method: Method,
        theta: Floats,
        groups: Groups,
        multiplicities: Floats,
        shares: Floats,
    ) -> tuple[Floats, sparse.csr_array]:
        """Return the contributions of each of n independent noise terms.

        Parameters
        ----------
        episodes, method, theta
            The fitted problem and its estimate, (d,).
        groups : Groups
            The G sampling units.
        multiplicities, shares : (G,) arrays
            How many units each group represents, and its fraction of all episodes.

        Returns
        -------
        scores : (n, d) array
        counts : (n, m) sparse array
        """


class MonteCarlo(Capability):
    """Values that are averages over random draws."""

    @abstractmethod
    def check_effective_sample_size(self, episodes: Episodes, theta: Floats) -> None:
        """Raise `FitError` if too few draws carry weight at `theta`, (d,)."""

    @abstractmethod
    def compute_monte_carlo_error(self, episodes: Episodes, theta: Floats) -> Floats:
        """Return the mean squared error, (d, d), that the draws cause in the loss's gradient."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledMonteCarlo(members)


@dataclass(frozen=True)
class _PooledMonteCarlo(MonteCarlo):
    members: Members[MonteCarlo]

    @override
    def check_effective_sample_size(self, episodes: Episodes, theta: Floats) -> None:
        self.members.map_shards(
            episodes,
            lambda member, shard: member.check_effective_sample_size(
                shard.episodes, theta[shard.columns]
            ),
        )

    @override
    def compute_monte_carlo_error(self, episodes: Episodes, theta: Floats) -> Floats:
        errors = self.members.map_shards(
            episodes,
            lambda member, shard: member.compute_monte_carlo_error(
                shard.episodes, theta[shard.columns]
            ),
        )
        total = np.zeros((len(theta), len(theta)))
        for index, error in errors.items():
            columns = self.members.pool.columns[index]
            total[np.ix_(columns, columns)] += error
        return total


class MeshAssessment(NamedTuple):
    """A model's assessment of its own discretization after a fit."""

    next_model: Model | None
    """The finer model to fit next; None if there is none."""
    spacing: float
    """A length whose square is proportional to the discretization error."""
    fault: str = ""
    """Why this fit may be wrong by more than a comparison with other meshes would show."""
    remark: str = ""
    """A note for the summary, if this fit is the last."""


class Refinement(Capability):
    """A loss that is computed on a mesh, which `fit` refines until the estimate is stable."""

    @property
    @abstractmethod
    def is_adaptive(self) -> bool:
        """Whether to stop once the error is small enough, rather than at a fixed resolution."""

    @property
    def needs_estimate(self) -> bool:
        """Whether the next mesh is adapted to an estimate, so that a failed fit gives none."""
        return False

    @abstractmethod
    def build_initial_mesh(self, episodes: Episodes) -> Model:
        """Return the model on its coarsest mesh."""

    @abstractmethod
    def assess_mesh(self, episodes: Episodes, theta: Floats | None) -> MeshAssessment:
        """Assess the mesh at its estimate `theta`, (d,), which is None if the solver failed."""

    def estimate_gradient_error(
        self, episodes: Episodes, method: Method, theta: Floats
    ) -> Floats | None:
        """Return a factor, (d, k), of the mean squared error of the loss's gradient at `theta`.

        None means that the error has a known order in `spacing`, and is to be extrapolated.
        """
        return None

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledRefinement(members)


@dataclass(frozen=True)
class _PooledRefinement(Refinement):
    """Refines all meshes together, so the change between two fits shows every model's error."""

    members: Members[Refinement]

    @property
    @override
    def is_adaptive(self) -> bool:
        return all(member.is_adaptive for member in self.members.capabilities.values())

    @property
    @override
    def needs_estimate(self) -> bool:
        return any(member.needs_estimate for member in self.members.capabilities.values())

    @override
    def build_initial_mesh(self, episodes: Episodes) -> Model:
        models = self.members.map_shards(
            episodes, lambda member, shard: member.build_initial_mesh(shard.episodes)
        )
        return self.members.replace_models(models)

    @override
    def assess_mesh(self, episodes: Episodes, theta: Floats | None) -> MeshAssessment:
        pool = self.members.pool
        parts = self.members.map_shards(
            episodes,
            lambda member, shard: member.assess_mesh(
                shard.episodes, None if theta is None else theta[shard.columns]
            ),
        )
        finer = {index: part.next_model for index, part in parts.items() if part.next_model}
        faults = (
            f"with {pool.format_member(index)}, {part.fault}"
            for index, part in parts.items()
            if part.fault
        )
        return MeshAssessment(
            self.members.replace_models(finer) if len(finer) == len(parts) else None,
            float(np.exp(np.mean(np.log([part.spacing for part in parts.values()])))),
            next(faults, ""),
            join_member_notes(pool, {index: [part.remark] for index, part in parts.items()}),
        )

    @override
    def estimate_gradient_error(
        self, episodes: Episodes, method: Method, theta: Floats
    ) -> Floats | None:
        parts = self.members.map_shards(
            episodes,
            lambda member, shard: member.estimate_gradient_error(
                shard.episodes, method, theta[shard.columns]
            ),
        )
        identity, columns = np.eye(len(theta)), self.members.pool.columns
        factors = [identity[:, columns[i]] @ part for i, part in parts.items() if part is not None]
        # Similar models err alike, and the square of a sum of n terms is at most n times theirs.
        return np.sqrt(len(factors)) * np.hstack(factors) if factors else None
