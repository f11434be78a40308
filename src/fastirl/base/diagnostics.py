"""Capabilities that describe a model: notes, plots, identification and divergences."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, override

from fastirl.base.joint_rank import combine_rank_analyses
from fastirl.base.loss import RankAnalysis
from fastirl.base.model import Capability, Members, ModelPool
from fastirl.base.plot_specs import PlotSpec
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats
from fastirl.utils.formatting import truncate_list

MAX_LISTED_MEMBERS = 5

type PlotBuilders = Mapping[str, Callable[..., PlotSpec]]
"""For each kind of plot, a function from the options of `Fit.plot` to its specification."""


class SummaryNotes(Capability):
    """Adds the family's own paragraphs to `Fit.summary`."""

    @abstractmethod
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        """Return paragraphs about the fit of `theta`, (d,), to `episodes`."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledSummaryNotes(members)


@dataclass(frozen=True)
class _PooledSummaryNotes(SummaryNotes):
    members: Members[SummaryNotes]

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        notes = self.members.map_shards(
            episodes,
            lambda member, shard: member.format_notes(shard.episodes, theta[shard.columns]),
        )
        return list(filter(None, [join_member_notes(self.members.pool, notes)]))


def join_member_notes(pool: ModelPool, notes: Mapping[int, list[str]]) -> str:
    """Return the first few non-empty notes of a pool's models, each prefixed with its model."""
    prefixed = [
        f"With {pool.format_member(index)}: {note}"
        for index, texts in notes.items()
        for note in texts
        if note
    ]
    return " ".join(truncate_list(prefixed, MAX_LISTED_MEMBERS))


class Plotting(Capability):
    """Adds the family's own kinds to `Fit.plot` and `Fit.report`. Not poolable."""

    @abstractmethod
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        """Return the plots of the fit of `theta`, (d,), to `episodes`."""


class Identifiability(Capability):
    """Enables `identify`."""

    missing_message = (
        "cannot `identify` its features without data. See the `identification` of a fit."
    )

    @abstractmethod
    def analyze_rank(self) -> RankAnalysis:
        """Return the directions of theta that change no behavior, from the model alone."""

    @classmethod
    @override
    def combine(cls, members: Members[Self]) -> Capability | None:
        return _PooledIdentifiability(members) if members.is_complete else None


@dataclass(frozen=True)
class _PooledIdentifiability(Identifiability):
    members: Members[Identifiability]

    @override
    def analyze_rank(self) -> RankAnalysis:
        pool, parts = self.members.pool, self.members.map(lambda member, _: member.analyze_rank())
        return combine_rank_analyses(list(parts.values()), pool.columns, len(pool.names))


class Divergences(NamedTuple):
    """Divergences between two distributions of trajectories."""

    kl: float
    """From the first to the second, in nats per episode."""
    reverse_kl: float
    hellinger: float
    """The squared Hellinger distance, from 0 to 2."""


class PolicyComparison(Capability):
    """Enables `compare` for a family that is not a finite MDP."""

    @abstractmethod
    def compute_divergences(self, a: object, b: object) -> Divergences:
        """Return the divergences between two solutions or policies under this model's dynamics."""
