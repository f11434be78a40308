"""Optional interfaces of what `Model.solve` returns, and of the results that hold a solution."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from fastirl.base.model import Model
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats


class DifferentiableSolution(ABC):
    """A solution with the optimal soft objective J* and its derivatives, in units of reward.

    It enables the Bregman divergence and the KL divergence between two thetas.
    """

    @property
    @abstractmethod
    def objective(self) -> float:
        """J*: the mean soft value of the start."""

    @property
    @abstractmethod
    def gradient(self) -> Floats:
        """(d,): the expected feature totals."""

    @property
    @abstractmethod
    def hessian(self) -> Floats:
        """(d, d): the second derivative of J* in theta."""

    def check_exponential_family(self) -> None:  # noqa: B027
        """Raise `InputError` if divergences between policies do not follow from J*."""


class DeterministicSolution(ABC):
    """A solution of a model with deterministic transitions. It enables the Hellinger distance."""

    @abstractmethod
    def compute_start_values(self) -> tuple[Floats, Floats]:
        """Return each start's probability and its soft value, as two arrays."""


class TrainedModel:
    """A result that was estimated from demonstrations: a fit or a behavioral clone."""

    # Read-only for type checkers. At run time, a property would become a dataclass default.
    if TYPE_CHECKING:

        @property
        def model(self) -> Model: ...

        @property
        def demonstrations(self) -> Episodes: ...


class SolvedModel(ABC):
    """A result that holds the solution of its `model`: a fit or a counterfactual."""

    if TYPE_CHECKING:

        @property
        def model(self) -> Model: ...

    @property
    @abstractmethod
    def solution(self) -> Any:
        """The soft-optimal behavior, in the form that `model.solve` returns."""


class FitResult(TrainedModel, SolvedModel):
    """An estimated reward, with its `model`, its `demonstrations` and its `solution`."""
