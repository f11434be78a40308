"""Population data: every decision that a known expert can make, with its expected count."""

from typing import Unpack, override

from fastirl.data.episodes import EpisodeOptions, Episodes
from fastirl.data.ragged import SequencesLike
from fastirl.utils.arrays import Floats


class PopulationEpisodes(Episodes):
    """Episodes of one decision each, weighted by its expected count in one episode of the expert.

    Parameters
    ----------
    states, actions, **options
        As for `Episodes`.
    expert : (T, S, A) or (S, A) array
        The expert's action probabilities.
    discount_factors : (n,) array or float
        Min-Max multiplies the weights by these. The likelihood does not.
    """

    is_population = True

    def __init__(
        self,
        states: SequencesLike,
        actions: SequencesLike,
        *,
        expert: Floats,
        discount_factors: Floats | float,
        **options: Unpack[EpisodeOptions],
    ) -> None:
        super().__init__(states, actions, **options)
        self.expert, self.discount_factors = expert, discount_factors

    def __repr__(self) -> str:
        return f"Demonstrations(population, with {self.decisions:.6g} decisions per episode)"

    @property
    @override
    def episodes(self) -> float:
        return 1.0
