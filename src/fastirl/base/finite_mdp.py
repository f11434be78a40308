"""The finite-MDP view of a model, on which `compare`, `from_policy` and `theory` operate."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastirl.base.diagnostics import Divergences
from fastirl.base.model import Capability, Model
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.typing import Seed


class VarianceDecomposition(NamedTuple):
    """The covariance of an episode's discounted total, by the source of its randomness."""

    action: Floats
    start: Floats
    transition: Floats


class DecisionIndices(NamedTuple):
    """The m observed decisions of n episodes, as indices. Fields are (m,) unless stated."""

    episode: Ints
    step: Ints
    state: Ints
    action: Ints
    next_state: Ints
    """The next state, or -1 where it was not observed."""
    elapsed_steps: Ints
    """The number of earlier decisions in the episode."""
    is_from_start: Bools
    """(n,): whether the first state is a draw from the model's start."""
    initial_state: Ints
    """(n,): the first state, or -1 if the episode has none."""


class OutcomeCounts(NamedTuple):
    """For each observed outcome: its row of the transitions, its count and its probability."""

    row_indices: Ints
    counts: Ints
    probabilities: Floats


class MarkovPolicy(ABC):
    """A Markov policy of a `FiniteMdp`."""

    probabilities: Floats
    """(T, S, A)."""

    @property
    @abstractmethod
    def log_probabilities(self) -> Floats:
        """(T, S, A): exact even where the probabilities underflow."""


class FiniteMdp[Policy: MarkovPolicy = Any](ABC):
    """Dynamic programming over finitely many states, in units of reward and with the discount.

    Tables are (T, S, A), values are (T, S), and T is 1 without a horizon. A reward's first axis may
    have length 1. Terminal states and actions that are not allowed hold 0.
    """

    horizon: int | None
    discount: float
    temperature: float
    is_allowed: Bools
    log_reference: Floats

    @property
    @abstractmethod
    def start(self) -> Floats:
        """(S,): the start distribution. Raises `InputError` if the model has none."""

    @property
    @abstractmethod
    def has_start(self) -> bool:
        """Whether the model has a start distribution."""

    @property
    @abstractmethod
    def is_reachable(self) -> Bools:
        """(T, S): where some policy can make a decision, from the start or else from any state."""

    @property
    @abstractmethod
    def is_deterministic(self) -> bool:
        """Whether each action has one outcome. The start may still be random."""

    @abstractmethod
    def validate_table(self, values: ArrayLike, name: str) -> Floats:
        """Return a user's (S,), (S, A) or (T, S, A) array as a table."""

    @abstractmethod
    def format_location(self, index: tuple[int, ...]) -> str:
        """Return a step, state and action in the user's labels."""

    @abstractmethod
    def replace_reward(self, reward: ArrayLike) -> Model:
        """Return the model with a user's table as its only feature, and no offset."""

    @abstractmethod
    def compute_rewards(self, theta: Floats) -> Floats:
        """Return the table features @ theta + offset."""

    @abstractmethod
    def combine_features(self, direction: Floats) -> Floats:
        """Return the table features @ direction."""

    @abstractmethod
    def validate_policy(self, policy: object, name: str, /) -> Policy:
        """Return the policy of a solution, an array of probabilities or an object with `policy`."""

    @abstractmethod
    def build_baseline_policy(self) -> Policy:
        """Return a policy under which no allowed action has negligible probability."""

    @abstractmethod
    def solve_optimal(self, reward: Floats, temperature: float) -> tuple[Policy, Floats]:
        """Return the optimal policy and its values at any temperature, including 0."""

    @abstractmethod
    def evaluate_policy(
        self, policy: Policy, reward: Floats, temperature: float = 0.0
    ) -> tuple[Floats, Floats]:
        """Return the values and advantages of reward - temperature * log density."""

    @abstractmethod
    def shape_reward(self, reward: Floats, values: Floats) -> Floats:
        """Return reward + discount * P values[t + 1] - values[t]."""

    @abstractmethod
    def compute_state_occupancy(self, policy: Policy, discount: float | None = None) -> Floats:
        """Return the discounted state occupancy, (T, S); by default with the model's discount."""

    @abstractmethod
    def simulate_episodes(
        self, policy: Policy, episodes: int, seed: Seed, steps: int | None
    ) -> Episodes:
        """Return `episodes` simulated episodes of at most `steps` decisions, as demonstrations."""

    @abstractmethod
    def compute_feature_mean(self, policy: Policy) -> Floats:
        """Return the expected discounted total of each feature from the start, (d,)."""

    @abstractmethod
    def compute_feature_mean_jvp(
        self, policy: Policy, occupancy: Floats, change: Floats, /
    ) -> Floats:
        """Return the derivative of that mean along a `change` of the policy's probabilities."""

    @abstractmethod
    def decompose_feature_covariance(
        self, policy: Policy, baseline: Policy | None = None
    ) -> VarianceDecomposition:
        """Return the covariance of the feature totals, or of their advantages under `baseline`."""

    @abstractmethod
    def decompose_return_variance(
        self, policy: Policy, values: Floats, advantages: Floats
    ) -> VarianceDecomposition:
        """Return the variance of the return that has these values and advantages."""

    @abstractmethod
    def compute_kl(self, a: Policy, b: Policy) -> float:
        """Return KL(a || b) between the distributions of episodes, in nats."""

    @abstractmethod
    def compute_divergences(self, a: Policy, b: Policy) -> Divergences:
        """Return the divergences between the distributions of episodes under `a` and `b`."""

    @abstractmethod
    def compute_extreme_returns(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return the least feasible return of `lower` and the greatest of `upper`, from each step.

        This is backward induction in the max-plus algebra, so it needs a horizon.
        """

    @abstractmethod
    def compute_advantage_bounds(self, reward: Floats) -> tuple[Floats, Floats]:
        """Return tables that bound every policy's advantages. Needs a horizon."""

    @abstractmethod
    def index_decisions(self, episodes: Episodes, /) -> DecisionIndices:
        """Check the episodes against the model, and return their decisions as indices."""

    @abstractmethod
    def count_transitions(self, decisions: DecisionIndices) -> OutcomeCounts:
        """Return the outcomes of all decisions but those of the last step. Needs a horizon."""

    @abstractmethod
    def decode_decisions(self, states: Ints, actions: Ints) -> tuple[RaggedArray, RaggedArray]:
        """Return indices, each (m,), as m episodes of one decision, in the model's labels."""


class Tabulation(Capability):
    """A model with one table of all its states and actions. Not poolable."""

    @abstractmethod
    def process(self) -> FiniteMdp:
        """Return the model as a finite MDP."""


def format_missing_finite_mdp_message(tool: str) -> str:
    """Return the end of the error for a model that lacks `Tabulation`, which `tool` needs."""
    return f"has no single table of all states and actions, as a Tabular has and `{tool}` needs."
