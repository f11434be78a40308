"""Capabilities for a reward that is any function of the features, such as a neural network."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from fastirl.base.loss import Method
from fastirl.base.model import Capability, Model
from fastirl.data.episodes import Episodes
from fastirl.utils.arrays import Floats

type Pullback = Callable[[], Floats]
type RewardFunction = Callable[[Floats], Floats]
"""Maps m feature vectors, (m, d), to their rewards, (m,)."""


class NonlinearLoss(ABC):
    """A loss as a function of the rewards at m feature vectors."""

    @property
    @abstractmethod
    def inputs(self) -> Floats:
        """(m, d): the feature vectors, in the user's units."""

    @abstractmethod
    def evaluate(self, rewards: Floats) -> tuple[float, Pullback]:
        """Return the total loss in nats, possibly infinite, and a function for its gradient."""

    @abstractmethod
    def create_hessian_product(self, rewards: Floats) -> Callable[[Floats], Floats]:
        """Return a function that multiplies the Hessian at `rewards` by a direction."""


class NonlinearReward(Capability):
    """Enables `fastirl.neural`. Not poolable."""

    missing_message = "cannot have a nonlinear reward. Give a Tabular or a Continuous model."

    @abstractmethod
    def build_reward_loss(self, episodes: Episodes, method: Method) -> NonlinearLoss:
        """Return the loss of the episodes as a function of the rewards."""

    @abstractmethod
    def with_reward(self, reward: RewardFunction) -> Model:
        """Return this model with the single feature "reward"."""

    @abstractmethod
    def without_lookahead(self) -> Model:
        """Return this model with choices that ignore their consequences, for cloning."""


class RewardMesh(Capability):
    """A model that evaluates the reward only at mesh nodes, which a flexible one may overfit."""

    @abstractmethod
    def with_default_mesh(self, episodes: Episodes) -> Model:
        """Return the model to train on first."""

    @abstractmethod
    def refine_for_reward(
        self, reward: RewardFunction, episodes: Episodes
    ) -> tuple[Model | None, str]:
        """Return any finer model to train on, and the error of this mesh for `reward`."""
