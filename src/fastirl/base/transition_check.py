"""The capability to compare a model's given dynamics with the observed transitions."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self, override

import numpy as np

from fastirl.base.loss import Method
from fastirl.base.model import Capability, Members
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats


class TransitionMismatch(NamedTuple):
    """An estimate of how the loss's gradient would change under the observed dynamics.

    Its mean is 0 if the model's dynamics are correct.
    """

    gradient_change: Floats
    """(d,)"""
    covariances: Floats
    """(2, d, d): its covariance, estimated from the episodes and from the model."""
    unit_count: int
    """The number of independent terms in `gradient_change`."""
    cause: str
    """Names the argument that disagrees with the episodes, for an error message."""
    remedy: str
    is_precise: bool = False
    """Whether it is precise enough to widen the intervals of a fit that is not rejected."""


class TransitionCheck(Capability):
    """Dynamics that the loss does not validate, so that `fit` must test them."""

    @abstractmethod
    def estimate_transition_mismatches(
        self, episodes: Episodes, method: Method, theta: Floats
    ) -> list[TransitionMismatch]:
        """Return the statistics to test at the estimate `theta`, (d,)."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledTransitionCheck(members)


@dataclass(frozen=True)
class _PooledTransitionCheck(TransitionCheck):
    members: Members[TransitionCheck]

    @override
    def estimate_transition_mismatches(
        self, episodes: Episodes, method: Method, theta: Floats
    ) -> list[TransitionMismatch]:
        pool = self.members.pool
        parts = self.members.map_shards(
            episodes,
            lambda member, shard: member.estimate_transition_mismatches(
                shard.episodes, method, theta[shard.columns]
            ),
        )
        mismatches = []
        for index, member_mismatches in parts.items():
            selection = np.eye(len(theta))[pool.columns[index]]
            mismatches += [
                mismatch._replace(
                    gradient_change=mismatch.gradient_change @ selection,
                    covariances=selection.T @ mismatch.covariances @ selection,
                    cause=f"With {pool.format_member(index)}: {mismatch.cause}",
                )
                for mismatch in member_mismatches
            ]
        return mismatches
