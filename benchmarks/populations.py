"""A population of episodes for each family, from which the `calibration` suite samples."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple, override

import numpy as np
from numpy.random import Generator
from scipy import stats

import fastirl
from benchmarks.designs import Design, sample_log_uniform
from benchmarks.problem import Floats, Ints
from fastirl.base import Model
from fastirl.data.episodes import EpisodeOptions


class Sample(NamedTuple):
    """The arguments of one fit."""

    model: Model
    demonstrations: fastirl.Demonstrations
    has_unseen_pairs: bool = False
    """Whether building the model took `unseen="stay"`."""


class Population(ABC):
    """The model to fit, and the distribution of episodes for each of K expert types."""

    model: Model
    demonstrations: fastirl.Demonstrations
    """The whole population, in which the types have equal shares."""
    type_count: int
    required_decision_count: float = 0.0
    episode_count: int = 16_000
    """The size of a finite population."""

    @abstractmethod
    def generate_sample(self, types: Ints, options: EpisodeOptions, rng: Generator) -> Sample:
        """Return the model to fit, and one episode for each entry of `types`."""

    def sample_episode_indices(self, types: Ints, rng: Generator) -> Ints:
        """Return a random episode of each type, in a finite population that is sorted by type."""
        episodes_per_type = self.episode_count // self.type_count
        return types * episodes_per_type + rng.integers(episodes_per_type, size=len(types))

    def compute_true_theta(self) -> Floats | None:
        """Return the population optimum, (d,); None unless it is finite and unique."""
        fit = fastirl.fit(self.model, self.demonstrations)
        return fit.theta.to_numpy() if fit.identification.determined.all() else None


class TabularPopulation(Population):
    """A random MDP, whose first feature depends on the state alone."""

    def __init__(self, design: Design, rng: Generator) -> None:
        self.design, count = design, design.parameter_count
        shape = state_count, action_count = design.size, int(rng.integers(2, 5))
        concentration = sample_log_uniform(rng, 1, 20) / state_count
        self.transitions = rng.dirichlet(np.full(state_count, concentration), shape)
        features = rng.normal(size=(*shape, count + 1))
        features[..., 0] = features[:, :1, 0]
        self.features = features[..., :count]
        expert_model = self._build_model(features)
        thetas = design.sample_expert_thetas(rng.normal(size=count) / math.sqrt(count), rng)
        policy_shape = design.step_count, *shape
        self.policies = np.array(
            [np.broadcast_to(expert_model.solve(theta).policy, policy_shape) for theta in thetas]
        )
        self.model, self.type_count = self._build_model(self.features), len(thetas)
        self.demonstrations = self._enumerate_decisions()
        observations = design.observations_per_pair or 0.0
        self.required_decision_count = observations * state_count * action_count

    @override
    def generate_sample(self, types: Ints, options: EpisodeOptions, rng: Generator) -> Sample:
        design, (state_count, action_count, _) = self.design, self.transitions.shape
        states, actions = [rng.integers(state_count, size=len(types))], []
        for step in range(design.step_count):
            actions.append(_sample_categorical(self.policies[types, step, states[-1]], rng))
            states.append(_sample_categorical(self.transitions[states[-1], actions[-1]], rng))
        lengths = design.sample_lengths(len(types), rng)
        data = fastirl.Demonstrations(
            *_truncate_episodes(np.transpose(states), np.transpose(actions), lengths), **options
        )
        if design.observations_per_pair is None:
            return Sample(self.model, data)
        build_model = partial(
            fastirl.Tabular.from_demonstrations,
            data,
            self.features,
            horizon=design.horizon,
            discount=design.discount,
            temperature=design.temperature,
            states=range(state_count),
            actions=range(action_count),
        )
        try:
            return Sample(build_model(), data)
        except fastirl.InputError:
            return Sample(build_model(unseen="stay"), data, has_unseen_pairs=True)

    def _build_model(self, features: Floats) -> fastirl.Tabular:
        design = self.design
        return fastirl.Tabular(
            self.transitions,
            features,
            horizon=design.horizon,
            discount=design.discount,
            temperature=design.temperature,
        )

    def _enumerate_decisions(self) -> fastirl.Demonstrations:
        """Return every decision as an episode of one step, weighted by its expected count."""
        distributions = np.full((self.type_count, self.design.size), 1 / self.design.size)
        counts = np.empty(self.policies.shape[1:])
        for step, survival in enumerate(self.design.survival):
            occupancy = distributions[..., None] * self.policies[:, step]
            counts[step] = survival * occupancy.mean(axis=0)
            distributions = np.tensordot(occupancy, self.transitions, 2)
        steps, states, actions = np.nonzero(counts > 1e-14)
        return fastirl.Demonstrations(
            states[:, None],
            actions[:, None],
            weights=counts[steps, states, actions],
            first_step=steps,
        )


class SimulatedPopulation(Population):
    """A finite set of episodes with vector states, which is sampled with replacement."""

    def simulate_episodes(
        self, design: Design, expert_model: Model, thetas: Floats, rng: Generator
    ) -> None:
        """Store equally many episodes for each row of `thetas`."""
        self.type_count, self.states, self.actions = len(thetas), [], []
        for theta in thetas:
            data = expert_model.solve(theta).simulate(
                self.episode_count // len(thetas), seed=rng, steps=design.step_count
            )
            states, actions = _truncate_episodes(
                np.asarray(data.states),
                np.asarray(data.actions),
                design.sample_lengths(len(data), rng),
            )
            self.states += states
            self.actions += actions
        self.demonstrations = fastirl.Demonstrations(self.states, self.actions)

    @override
    def generate_sample(self, types: Ints, options: EpisodeOptions, rng: Generator) -> Sample:
        indices = self.sample_episode_indices(types, rng)
        states, actions = ([rows[i] for i in indices] for rows in (self.states, self.actions))
        return Sample(self.model, fastirl.Demonstrations(states, actions, **options))


class LinearQuadraticPopulation(SimulatedPopulation):
    """A random stable system with diagonal costs. The omitted term is linear in the control."""

    def __init__(self, design: Design, rng: Generator) -> None:
        dimension = design.parameter_count - 1
        state_matrix = np.eye(dimension) + 0.5 * rng.normal(size=(dimension, dimension))
        state_matrix *= rng.uniform(0.6, 1) / np.abs(np.linalg.eigvals(state_matrix)).max()
        control_matrix, noise = rng.normal(size=(dimension, 1)), sample_log_uniform(rng, 0.01, 1)
        features = fastirl.LinearQuadratic.costs(dimension, 1, target=rng.normal(size=dimension))
        omitted = np.zeros((dimension + 2, dimension + 2))
        omitted[-1, -2] = omitted[-2, -1] = 0.5
        self.model, expert_model = (
            fastirl.LinearQuadratic(
                state_matrix,
                control_matrix,
                model_features,
                horizon=design.horizon,
                discount=design.discount,
                temperature=design.temperature,
                noise=noise,
                start=(np.zeros(dimension), 1.0),
            )
            for model_features in (features, {**features, "omitted": omitted})
        )
        thetas = design.sample_expert_thetas(rng.lognormal(0, 0.7, dimension + 1), rng)
        self.simulate_episodes(design, expert_model, thetas, rng)


class ContinuousPopulation(SimulatedPopulation):
    """A noisy, saturating system with one state and one action."""

    episode_count = 1600  # a larger population needs a much finer mesh

    def __init__(self, design: Design, rng: Generator) -> None:
        count, persistence = design.parameter_count, rng.uniform(0.6, 1.2)
        gain, noise = rng.uniform(0.3, 1), sample_log_uniform(rng, 0.1, 0.5)

        def simulate_step(states: Floats, actions: Floats, rng: Generator) -> Floats:
            return np.tanh(
                persistence * states + gain * actions + rng.normal(0, noise, states.shape)
            )

        def compute_features(x: Floats, u: Floats, *, has_omitted_term: bool) -> Floats:
            columns = [x, u**2, x**2, x * u, np.sin(3 * x)][:count]
            return np.hstack(columns + [u] * has_omitted_term)

        self.model, expert_model = (
            fastirl.Continuous(
                simulate_step,
                partial(compute_features, has_omitted_term=has_omitted_term),
                state_bounds=([-1], [1]),
                action_bounds=([-1], [1]),
                horizon=design.step_count,
                temperature=design.temperature,
                start=np.linspace(-0.9, 0.9, 19)[:, None],
                resolution=65 if has_omitted_term else None,
            )
            for has_omitted_term in (False, True)
        )
        thetas = design.sample_expert_thetas(rng.normal(size=count) / math.sqrt(count), rng)
        self.simulate_episodes(design, expert_model, thetas, rng)


class SampledPopulation(Population):
    """Feature totals that are correlated and Gaussian under the reference policy.

    An expert's totals are then Gaussian too. Each sample has 300 to 10,000 new importance draws
    around its own mean.
    """

    def __init__(self, design: Design, rng: Generator) -> None:
        count, self.temperature = design.parameter_count, design.temperature
        self.draw_count = round(sample_log_uniform(rng, 300, 10_000))
        factor = rng.normal(size=(count + 1, 2 * count)) / math.sqrt(2 * count)
        covariance = factor @ factor.T
        thetas = design.sample_expert_thetas(rng.normal(size=count) / math.sqrt(count), rng)
        self.means = (thetas @ covariance)[:, :count] / self.temperature
        self.covariance, self.type_count = covariance[:count, :count], len(thetas)

    @override
    def compute_true_theta(self) -> Floats:
        return self.temperature * np.linalg.solve(self.covariance, self.means.mean(axis=0))

    @override
    def generate_sample(self, types: Ints, options: EpisodeOptions, rng: Generator) -> Sample:
        reference = stats.multivariate_normal(cov=self.covariance)
        totals = self.means[types] + reference.rvs(len(types), rng)
        mean = np.average(totals, axis=0, weights=options.get("weights"))
        proposal = stats.multivariate_normal(mean, 1.5 * self.covariance)
        draws = proposal.rvs(self.draw_count, rng)
        log_weights = reference.logpdf(draws) - proposal.logpdf(draws)
        model = fastirl.Sampled(draws, log_weights=log_weights, temperature=self.temperature)
        return Sample(model, model.demonstrations(totals, **options))


class NetworkPopulation(Population):
    """Trips between opposite corners of a grid of one-way links with random attributes."""

    def __init__(self, design: Design, rng: Generator) -> None:
        side, count = 4 + design.size // 8, design.parameter_count
        nodes = np.arange(side**2).reshape(side, side)
        names = [f"x{index}" for index in range(count + 1)]
        link_count = 2 * side * (side - 1)
        links = {
            "link": np.arange(link_count),
            "from_node": np.append(nodes[:, :-1], nodes[:-1]),
            "to_node": np.append(nodes[:, 1:], nodes[1:]),
            **{name: rng.normal(0, 0.5, link_count) for name in names},
        }
        self.model, expert_model = (
            fastirl.RoadNetwork(links, features=features, temperature=design.temperature)
            for features in (names[:-1], names)
        )
        thetas = design.sample_expert_thetas(rng.normal(size=count) / math.sqrt(count), rng)
        trip_count = self.episode_count // len(thetas)
        demand = {"origin": [0], "destination": [side**2 - 1], "trips": [trip_count]}
        self.type_count = len(thetas)
        self.routes = np.vstack(
            [expert_model.solve(theta).simulate(demand, seed=rng).routes for theta in thetas]
        )
        self.demonstrations = fastirl.Trips(self.routes, first_link_given=False)

    @override
    def generate_sample(self, types: Ints, options: EpisodeOptions, rng: Generator) -> Sample:
        routes = self.routes[self.sample_episode_indices(types, rng)]
        return Sample(self.model, fastirl.Trips(routes, first_link_given=False, **options))


POPULATION_CLASSES = {
    "tabular": TabularPopulation,
    "linear-quadratic": LinearQuadraticPopulation,
    "road network": NetworkPopulation,
    "continuous": ContinuousPopulation,
    "sampled": SampledPopulation,
}


def _sample_categorical(probabilities: Floats, rng: Generator) -> Ints:
    """Return one column index for each row of `probabilities`."""
    cumulative = probabilities[:, :-1].cumsum(axis=1)
    return (rng.random((len(probabilities), 1)) > cumulative).sum(axis=1)


def _truncate_episodes(
    states: np.ndarray, actions: np.ndarray, lengths: Ints
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Keep the first `lengths` decisions of each episode, and the state that follows them."""
    return (
        [row[: length + 1] for row, length in zip(states, lengths.tolist(), strict=True)],
        [row[:length] for row, length in zip(actions, lengths.tolist(), strict=True)],
    )
