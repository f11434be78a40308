"""Problems on lattices, whose true transitions give a reference for `ModelFree`.

The estimator was developed on `bus`, `grid`, `inventory` and `treatment`. `savings` and `exit` are
held out: do not tune to them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

import fastirl

type Floats = NDArray[np.float64]
type FeatureFunction = Callable[[Floats, Floats], dict[str, Floats]]

IRRELEVANT_COLUMN_COUNT = 20
AUTOCORRELATION = 0.9


@dataclass(frozen=True)
class Sample:
    """The same episodes as lattice indices, and as vectors with irrelevant columns."""

    indexed: fastirl.Demonstrations
    vectors: fastirl.Demonstrations
    model: fastirl.ModelFree


@dataclass(frozen=True)
class LatticeProblem:
    """S states with coordinates `points`. Missing probability in `transitions` terminates."""

    points: Floats
    transitions: Floats
    features: FeatureFunction
    theta: dict[str, float]
    start: Floats
    step_count: int
    discount: float
    horizon: int | None = None

    @cached_property
    def known_model(self) -> fastirl.Tabular:
        """The model with the true transitions. Any terminal state is the last."""
        state_count, action_count, _ = self.transitions.shape
        actions = np.tile(np.arange(action_count), state_count)[:, None]
        columns = self.features(self.points.repeat(action_count, axis=0), actions)
        features = {name: np.reshape(column, (state_count, -1)) for name, column in columns.items()}
        options = {"discount": self.discount, "horizon": self.horizon}
        hazards = 1 - self.transitions.sum(axis=2)
        if hazards.max() < 1e-12:
            return fastirl.Tabular(self.transitions, features, start=self.start, **options)
        transitions = np.pad(self.transitions, [(0, 1), (0, 0), (0, 1)])
        transitions[:, :, -1] = np.pad(hazards.clip(0), [(0, 1), (0, 0)], constant_values=1)
        padded = {name: np.pad(table, [(0, 1), (0, 0)]) for name, table in features.items()}
        start = np.append(self.start, 0)
        return fastirl.Tabular(transitions, padded, start=start, terminal=[state_count], **options)

    def draw_sample(self, decision_count: int, seed: int, *, is_rotated: bool = False) -> Sample:
        """Simulate episodes until they hold `decision_count` decisions."""
        rng, solution = np.random.default_rng(seed), self.known_model.solve(self.theta)
        count = 4 * decision_count // self.step_count
        episodes = solution.simulate(count, steps=self.step_count, seed=seed)
        count = int(np.searchsorted(np.cumsum(episodes.lengths), decision_count)) + 1
        paths, actions = episodes.states[:count], episodes.actions[:count]
        noise = rng.normal(size=(count, self.step_count + 1, IRRELEVANT_COLUMN_COUNT))
        for step in range(self.step_count):
            noise[:, step + 1] *= np.sqrt(1 - AUTOCORRELATION**2)
            noise[:, step + 1] += AUTOCORRELATION * noise[:, step]
        means, scales = self.points.mean(axis=0), self.points.std(axis=0)
        points = np.vstack([(self.points - means) / scales, np.zeros(len(means))])
        rotation = np.eye(len(means) + IRRELEVANT_COLUMN_COUNT)
        if is_rotated:
            rotation = np.linalg.qr(rng.normal(size=rotation.shape))[0]
        states = [
            np.hstack([points[path], columns[: len(path)]]) @ rotation
            for path, columns in zip(paths, noise, strict=True)
        ]
        terminated = [path[-1] == len(self.points) for path in paths]

        def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
            return self.features(states @ rotation[: len(means)].T * scales + means, actions)

        return Sample(
            fastirl.Demonstrations(paths, actions),
            fastirl.Demonstrations(states, actions, terminated=terminated),
            fastirl.ModelFree(
                compute_features,
                actions=range(self.transitions.shape[1]),
                discount=self.discount,
                horizon=self.horizon,
            ),
        )


def tabulate_transitions(
    shape: tuple[int, ...],
    action_count: int,
    list_outcomes: Callable[..., list[tuple[tuple[int, ...], float]]],
) -> tuple[Floats, Floats]:
    """Return the points and transitions for `list_outcomes(*point, action)`, clipped to `shape`."""
    points = list(product(*map(range, shape)))
    transitions = np.zeros((len(points), action_count, len(points)))
    for (index, point), action in product(enumerate(points), range(action_count)):
        for next_point, probability in list_outcomes(*point, action):
            next_index = np.ravel_multi_index(next_point, shape, mode="clip")
            transitions[index, action, next_index] += probability
    return np.array(points, float), transitions


def build_bus() -> LatticeProblem:
    """Rust's group 4 at his estimates, observed for 100 months from the stationary distribution."""
    increments = list(enumerate([0.3919, 0.5953, 0.0128]))
    points, transitions = tabulate_transitions(
        (90,),
        2,
        lambda mileage, action: [((mileage * (1 - action) + k,), p) for k, p in increments],
    )

    def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
        return {"RC": -1.0 * actions[:, 0], "theta11": -0.001 * states[:, 0] * (1 - actions[:, 0])}

    theta, start = {"RC": 10.075, "theta11": 2.293}, np.full(90, 1 / 90)
    uniform = LatticeProblem(points, transitions, compute_features, theta, start, 100, 0.9999)
    policy = np.reshape(uniform.known_model.solve(theta).policy, (90, 2))
    start = start @ np.linalg.matrix_power(np.einsum("sa,sat->st", policy, transitions), 4096)
    start /= start.sum()
    return LatticeProblem(points, transitions, compute_features, theta, start, 100, 0.9999)


def build_grid() -> LatticeProblem:
    """A 10 x 10 grid with four moves. With probability 0.2, a uniform draw replaces the choice."""
    directions = [(1, 0), (-1, 0), (0, 1), (0, -1)]
    points, transitions = tabulate_transitions(
        (10, 10),
        4,
        lambda x, y, action: [
            ((x + dx, y + dy), 0.05 + 0.8 * (index == action))
            for index, (dx, dy) in enumerate(directions)
        ],
    )

    def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
        x, y = states.T
        return {
            "goal": np.exp(-((x - 7) ** 2 + (y - 7) ** 2) / 8),
            "hazard": np.exp(-((x - 3) ** 2 + (y - 5) ** 2) / 8),
            "east": x / 9,
            "climb": 1.0 * (actions[:, 0] == 2),
        }

    theta = {"goal": 1.0, "hazard": -1.0, "east": -0.5, "climb": -0.5}
    return LatticeProblem(points, transitions, compute_features, theta, np.full(100, 0.01), 25, 0.9)


def build_inventory() -> LatticeProblem:
    """Twelve undiscounted periods: order 0, 3 or 6 units at a price that follows a random walk."""
    demands = list(enumerate([0.1, 0.2, 0.3, 0.25, 0.15]))
    price_changes = [(-1, 0.2), (0, 0.6), (1, 0.2)]
    points, transitions = tabulate_transitions(
        (25, 7),
        3,
        lambda stock, price, action: [
            ((max(stock - demand, 0) + 3 * action, price + change), p * q)
            for (demand, p), (change, q) in product(demands, price_changes)
        ],
    )

    def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
        stock, price = states.T
        return {
            "sales": sum(p * np.minimum(stock, demand) for demand, p in demands),
            "holding": stock / 10,
            "spending": actions[:, 0] * (1 + price / 3),
            "ordering": 1.0 * (actions[:, 0] > 0),
        }

    theta = {"sales": 0.8, "holding": -0.6, "spending": -0.5, "ordering": -0.5}
    start = (points[:, 0] < 16) / (16 * 7)
    return LatticeProblem(points, transitions, compute_features, theta, start, 12, 1.0, 12)


def build_treatment() -> LatticeProblem:
    """A dose of 0, 1 or 2 lowers severity and raises toxicity. Severity makes death likelier."""

    def list_outcomes(severity: int, toxicity: int, dose: int) -> list:
        survival = 1 - 1 / (1 + np.exp(4.5 - 0.25 * severity))
        return [
            ((severity + 1 - dose + shock, toxicity + dose - recovery), survival * p * q)
            for (shock, p), (recovery, q) in product(
                [(-1, 0.2), (0, 0.6), (1, 0.2)], [(0, 0.2), (1, 0.6), (2, 0.2)]
            )
        ]

    def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
        severity, toxicity = states.T
        return {
            "alive": np.ones(len(states)),
            "severity": severity / 10,
            "toxicity": (toxicity / 5) ** 2,
            "dose": 1.0 * actions[:, 0],
        }

    points, transitions = tabulate_transitions((16, 10), 3, list_outcomes)
    theta = {"alive": 0.5, "severity": -0.5, "toxicity": -0.5, "dose": -0.3}
    start = (points[:, 1] < 5) / 80
    return LatticeProblem(points, transitions, compute_features, theta, start, 30, 0.9)


def build_savings() -> LatticeProblem:
    """Ten periods: draw down, hold or add to wealth, with an income that follows a random walk."""

    def list_outcomes(wealth: int, income: int, action: int) -> list:
        changes = [(-1, 0.25), (0, 0.5), (1, 0.25)]
        return [
            ((wealth + 2 * (action - 1) + shock, income + change), p * q)
            for (shock, p), (change, q) in product(changes, changes)
        ]

    def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
        wealth, income = states.T
        return {
            "consumption": np.log(4 + income - actions[:, 0]),
            "wealth": np.sqrt(wealth + 1),
            "adjustment": 1.0 * (actions[:, 0] != 1),
        }

    points, transitions = tabulate_transitions((24, 6), 3, list_outcomes)
    theta = {"consumption": 2.0, "wealth": 0.4, "adjustment": -0.3}
    start = (points[:, 0] < 16) / (16 * 6)
    return LatticeProblem(points, transitions, compute_features, theta, start, 10, 0.95, 10)


def build_exit() -> LatticeProblem:
    """A firm waits, invests or exits, which terminates. Its demand follows a random walk."""

    def list_outcomes(demand: int, capital: int, action: int) -> list:
        return [
            ((demand + change, capital + action - depreciation), p * q * (action < 2))
            for (change, p), (depreciation, q) in product(
                [(-1, 0.3), (0, 0.4), (1, 0.3)], [(0, 0.6), (1, 0.4)]
            )
        ]

    def compute_features(states: Floats, actions: Floats) -> dict[str, Floats]:
        demand, capital = states.T
        is_active = 1.0 * (actions[:, 0] < 2)
        return {
            "revenue": is_active * demand * np.sqrt(capital + 1) / 20,
            "fixed_cost": is_active,
            "investment": 1.0 * (actions[:, 0] == 1),
        }

    points, transitions = tabulate_transitions((15, 8), 3, list_outcomes)
    theta = {"revenue": 1.0, "fixed_cost": -0.8, "investment": -0.8}
    start = np.full(120, 1 / 120)
    return LatticeProblem(points, transitions, compute_features, theta, start, 20, 0.9)


PROBLEM_BUILDERS = {
    "bus": build_bus,
    "grid": build_grid,
    "inventory": build_inventory,
    "treatment": build_treatment,
    "savings": build_savings,
    "exit": build_exit,
}
