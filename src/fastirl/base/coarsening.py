"""The capability of a model whose global search can run on simplified episodes."""

from abc import abstractmethod

from fastirl.base.model import Capability
from fastirl.data.episodes import Episodes


class Coarsening(Capability):
    """Lets `fit` search for the optimum on a cheaper problem, and then only refine the result."""

    @abstractmethod
    def coarsen_episodes[E: Episodes](self, episodes: E) -> E | None:
        """Return episodes with nearly the same loss at a much lower cost, or else None."""
