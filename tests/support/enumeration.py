"""Brute-force reference solutions for small problems, sharing no code with the library.

`ReferenceProblem.solve` iterates the soft Bellman operator, with two forward-mode derivatives.
`ReferenceProblem.iter_trajectories` enumerates trajectories, so expectations are finite sums.
`generate_problems` draws random small problems over every option of `Tabular`.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from scipy import sparse

import fastirl


@dataclass(frozen=True)
class Jet:
    """An array of functions of theta; the derivatives add one and two trailing axes."""

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray

    @classmethod
    def from_linear(cls, value, gradient):
        return cls(value, gradient, np.zeros((*gradient.shape, gradient.shape[-1])))

    def map(self, linear_map):
        return Jet(linear_map(self.value), linear_map(self.gradient), linear_map(self.hessian))

    def contract_weights(self, weights):
        """Contract the first axis with the last axis of `weights`."""
        return self.map(lambda part: np.tensordot(weights, part, 1))

    def __getitem__(self, index):
        return self.map(lambda part: part[index])

    def __mul__(self, factor):
        return self.map(lambda part: part * factor)

    def __add__(self, other):
        return Jet(
            self.value + other.value, self.gradient + other.gradient, self.hessian + other.hessian
        )

    def __sub__(self, other):
        return self + other * -1

    def __radd__(self, zero):
        return self


class BellmanStage(NamedTuple):
    """The soft-optimal solution at one step. `reward` includes temperature * log(reference)."""

    reward: Jet
    value: Jet
    log_policy: Jet
    policy: np.ndarray


class ReferenceEpisode(NamedTuple):
    states: tuple
    actions: tuple
    first_step: int = 0

    def list_decisions(self):
        """Return (time, state, action) for each decision."""
        return list(zip(itertools.count(self.first_step), self.states, self.actions))


@dataclass
class ReferenceSample:
    episodes: list
    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None

    @property
    def frequencies(self):
        return np.ones(len(self.episodes)) if self.weights is None else self.weights

    def to_demonstrations(self):
        states, actions, first_step = zip(*self.episodes, strict=True)
        return fastirl.Demonstrations(
            states,
            actions,
            first_step=first_step,
            weights=self.weights,
            weight_type=None if self.weights is None else "frequency",
            clusters=self.clusters,
        )

    def sum_weighted(self, episode_values):
        return sum(
            jet * weight for jet, weight in zip(episode_values, self.frequencies, strict=True)
        )


def get_at_step(sequence, time):
    """Return the entry at step `time`; a sequence of length 1 is time-invariant."""
    return sequence[min(time, len(sequence) - 1)]


@dataclass
class ReferenceProblem:
    """A problem as dense arrays, with the equivalent constructor arguments of `Tabular`.

    The first axis of `transitions`, `features`, `offset` and `allowed` is time, or has length 1.
    """

    transitions: np.ndarray = field(repr=False)
    features: np.ndarray = field(repr=False)
    offset: np.ndarray = field(repr=False)
    allowed: np.ndarray = field(repr=False)
    reference: np.ndarray = field(repr=False)
    terminal: np.ndarray = field(repr=False)
    start: np.ndarray | None = field(repr=False)
    horizon: int | None = field(repr=False)
    discount: float = field(repr=False)
    temperature: float = field(repr=False)
    theta: np.ndarray
    arguments: dict

    def build_model(self, **changes):
        return fastirl.Tabular(**self.arguments | changes)

    def solve(self, theta):
        """Return one stage per step or, without a horizon, only the fixed point."""
        state_count, feature_count = len(self.terminal), len(theta)
        value = Jet.from_linear(np.zeros(state_count), np.zeros((state_count, feature_count)))
        if self.horizon is not None:
            stages = []
            for time in reversed(range(self.horizon)):
                stages.insert(0, self._apply_soft_bellman(theta, time, value))
                value = stages[0].value
            return stages
        for _ in range(10_000):
            stage = self._apply_soft_bellman(theta, 0, value)
            change, value = stage.value - value, stage.value
            if all(np.abs(part).max() < 1e-12 for part in vars(change).values()):
                return [stage]
        raise AssertionError("Value iteration did not converge in 10,000 iterations.")

    def _apply_soft_bellman(self, theta, time, next_value):
        features, temperature = get_at_step(self.features, time), self.temperature
        offset = get_at_step(self.offset, time) + temperature * np.log(self.reference)
        reward = Jet.from_linear(features @ theta + offset, features)
        transitions = get_at_step(self.transitions, time)
        q = reward + next_value.contract_weights(transitions) * self.discount
        is_nonterminal = ~self.terminal
        scaled = np.where(get_at_step(self.allowed, time), q.value / temperature, -np.inf)
        log_sum = np.where(is_nonterminal, np.logaddexp.reduce(scaled, axis=1), 0)
        policy = np.exp(np.where(is_nonterminal[:, None], scaled - log_sum[:, None], -np.inf))
        gradient = np.einsum("sa,saj->sj", policy, q.gradient)
        centered_gradient = q.gradient - gradient[:, None]
        curvature = (
            q.hessian + centered_gradient[..., None] * centered_gradient[..., None, :] / temperature
        )
        value = Jet(temperature * log_sum, gradient, np.einsum("sa,sajk->sjk", policy, curvature))
        return BellmanStage(reward, value, (q - value[:, None]) * (1 / temperature), policy)

    def iter_trajectories(self, policy, state, time=0):
        """Yield (probability, decisions) for every trajectory from `state` at step `time`."""
        if time == self.horizon or self.terminal[state]:
            yield 1.0, ()
            return
        for action in np.flatnonzero(get_at_step(policy, time)[state]):
            action_probability = get_at_step(policy, time)[state, action]
            decision = (time, state, action)
            if time + 1 == self.horizon:
                yield action_probability, (decision,)
                continue
            row = get_at_step(self.transitions, time)[state, action]
            for successor in np.flatnonzero(row):
                for probability, suffix in self.iter_trajectories(policy, successor, time + 1):
                    yield action_probability * row[successor] * probability, (decision, *suffix)

    def compute_trajectory_distribution(self, policy):
        """Return the probability of every trajectory, keyed by its decisions."""
        distribution = {}
        for state in np.flatnonzero(self.start):
            for probability, decisions in self.iter_trajectories(policy, state):
                distribution[decisions] = (
                    distribution.get(decisions, 0) + self.start[state] * probability
                )
        return distribution

    def compute_log_likelihood(self, stages, episode):
        return sum(get_at_step(stages, t).log_policy[s, a] for t, s, a in episode.list_decisions())

    def compute_episode_loss(self, stages, episode, method):
        """Return one episode's loss in nats."""
        if method == "mle":
            return self.compute_log_likelihood(stages, episode) * -1
        decisions = episode.list_decisions()
        initial_value = get_at_step(stages, episode.first_step).value
        uses_start_distribution = self.start is not None and episode.first_step == 0
        loss = (
            initial_value.contract_weights(self.start)
            if uses_start_distribution
            else initial_value[episode.states[0]]
        )
        for k, (time, state, action) in enumerate(decisions):
            loss -= get_at_step(stages, time).reward[state, action] * self.discount**k
        if time + 1 != self.horizon and not self.terminal[episode.states[-1]]:
            next_probabilities = get_at_step(self.transitions, time)[state, action] * ~self.terminal
            continuation_value = get_at_step(stages, time + 1).value.contract_weights(
                next_probabilities / next_probabilities.sum()
            )
            loss -= continuation_value * self.discount ** len(decisions)
        return loss * (1 / self.temperature)

    def compute_episode_losses(self, theta, sample, method):
        """Return each episode's loss, unweighted."""
        stages = self.solve(theta)
        losses = {
            episode: self.compute_episode_loss(stages, episode, method)
            for episode in set(sample.episodes)
        }
        return [losses[episode] for episode in sample.episodes]

    def compute_loss(self, theta, sample, method):
        return sample.sum_weighted(self.compute_episode_losses(theta, sample, method))

    def find_minimizer(self, sample, method):
        """Return the minimizer by undamped Newton steps, or None if near-singular or divergent."""
        theta = self.theta
        for _ in range(12):
            loss = self.compute_loss(theta, sample, method)
            if np.linalg.eigvalsh(loss.hessian)[0] < 0.1 or np.abs(theta).max() > 5:
                return None
            step = np.linalg.solve(loss.hessian, loss.gradient)
            theta = theta - step
            if np.abs(step).max() < 1e-7:
                return theta
        return None

    def draw_sample(
        self, seed, count, *, censored=False, late=False, weighted=False, clustered=False
    ):
        """Draw episodes from the soft-optimal policy at `self.theta`."""
        rng = np.random.default_rng(seed)
        policy = [stage.policy for stage in self.solve(self.theta)]
        return ReferenceSample(
            [self._draw_episode(rng, policy, censored, late) for _ in range(count)],
            weights=rng.integers(1, 4, count).astype(float) if weighted else None,
            clusters=rng.permutation(count) % 9 if clustered else None,
        )

    def _draw_episode(self, rng, policy, censored, late):
        first_step = int(rng.integers(self.horizon or 2)) if late else 0
        uniform_start = ~self.terminal / (~self.terminal).sum()
        start = uniform_start if self.start is None or first_step else self.start
        end = self.horizon or first_step + 6
        if censored:
            end = int(rng.integers(first_step, end)) + 1
        states, actions = [_draw_index(rng, start)], []
        for time in range(first_step, end):
            actions.append(_draw_index(rng, get_at_step(policy, time)[states[-1]]))
            row = get_at_step(self.transitions, time)[states[-1], actions[-1]]
            states.append(_draw_index(rng, row))
            if self.terminal[states[-1]]:
                break
        # Omit undefined final states, and half of those that the model implies.
        transition_argument = self.arguments["transitions"]
        is_undefined = isinstance(transition_argument, list) and time == len(transition_argument)
        is_implied = time + 1 == self.horizon or not row[self.terminal].any()
        if is_undefined or (is_implied and rng.random() < 0.5):
            states.pop()
        return ReferenceEpisode(tuple(states), tuple(actions), first_step)


def _draw_index(rng, probabilities):
    return int(rng.choice(len(probabilities), p=probabilities))


FINITE_HORIZON_KINDS = (
    "horizon",
    "horizon discount",
    "horizon terminal",
    "horizon discount terminal",
)
INFINITE_HORIZON_KINDS = ("discount", "terminal", "discount terminal")
PROBLEM_OPTIONS = {
    "ending": FINITE_HORIZON_KINDS + INFINITE_HORIZON_KINDS,
    "dynamics": ("dense", "sparse", "successors"),
    "varying": (False, True),
    "features": ("pair", "state", "timed", "sparse", "dict"),
    "on_arrival": (False, True),
    "allowed": (None, "pair", "timed"),
    "reference": (None, "action", "pair"),
    "offset": (None, "state", "pair", "timed"),
    "temperature": (1.0, 0.6, 2.5),
    "start": (True, False),
}


def make_random_problem(seed, **options):
    """Return a small problem whose value is finite at every theta.

    Unspecified options are drawn from `PROBLEM_OPTIONS`. Time-varying ones need a finite horizon
    and are ignored otherwise.
    """
    rng = np.random.default_rng(seed)
    options = {
        name: values[rng.integers(len(values))] for name, values in PROBLEM_OPTIONS.items()
    } | options
    ending = options["ending"].split()
    horizon = int(rng.integers(1 + options["varying"], 4)) if "horizon" in ending else None
    discount = float(rng.choice([0.0, 0.3, 0.5, 0.7, 0.7])) if "discount" in ending else 1.0
    nonterminal_count, action_count, feature_count = (
        int(rng.integers(low, 4)) for low in (2, 2, 1)
    )
    state_count = nonterminal_count + ("terminal" in ending)
    terminal = rng.permutation(state_count) >= nonterminal_count
    pair_shape = (state_count, action_count)
    shapes = {"state": (state_count,), "action": (action_count,), "pair": pair_shape}
    shapes["timed"] = (horizon, *pair_shape) if horizon else pair_shape
    full_shape = (horizon or 1, *pair_shape)

    def broadcast_to_full_shape(array):
        return np.broadcast_to(array[:, None] if array.ndim == 1 else array, full_shape)

    arguments = {"horizon": horizon, "discount": discount, "temperature": options["temperature"]}
    if terminal.any():
        arguments["terminal"] = (
            terminal if rng.random() < 0.5 else np.flatnonzero(terminal).tolist()
        )
    if options["allowed"]:
        draws = rng.random(shapes[options["allowed"]])
        arguments["allowed"] = (draws > 0.25) | (draws == draws.max(-1, keepdims=True))
    if options["reference"]:
        arguments["reference"] = rng.uniform(0.4, 2, shapes[options["reference"]])
    if options["offset"]:
        arguments["offset"] = rng.uniform(-1, 1, shapes[options["offset"]])
    if options["start"]:
        arguments["start"] = _draw_distributions(rng, ~terminal)
    allowed = broadcast_to_full_shape(arguments.get("allowed", np.ones(pair_shape, bool)))

    varying = bool(options["varying"] and horizon)
    dynamics, is_proper = options["dynamics"], ending == ["terminal"]
    is_allowed = allowed if varying else allowed.any(0, keepdims=True)
    transitions = np.array(
        [_draw_transitions(rng, mask, terminal, dynamics, is_proper) for mask in is_allowed]
    )
    transition_argument = [_convert_transitions(matrix, dynamics) for matrix in transitions]
    if dynamics == "successors" and not varying and options["allowed"] == "pair":
        del arguments["allowed"]  # the -1 successors encode the same mask

    form, names = options["features"], [f"x{j}" for j in range(feature_count)]
    kinds = {"dict": ["state", "timed", "pair"], "sparse": ["pair"] * 3}.get(form, [form] * 3)
    columns = [rng.uniform(-1, 1, shapes[kind]) for kind in kinds[:feature_count]]
    features = np.stack([broadcast_to_full_shape(column) for column in columns], axis=-1)
    if form == "dict":
        arguments["features"] = dict(zip(names, columns, strict=True))
    elif form == "sparse":
        features = features * (rng.random((*pair_shape, feature_count)) < 0.8)
        features[:, np.argmin(terminal)] += 0.5  # no feature is confined to terminal states
        arguments |= {
            "features": sparse.csr_array(features[0].reshape(-1, feature_count)),
            "names": names,
        }
    else:
        arguments |= {"features": np.stack(columns, axis=-1), "names": names}
    if options["on_arrival"] and kinds[0] == "state":
        arguments["on_arrival"] = names[:1]
        features[..., 0] = transitions @ columns[0]
    elif varying and rng.random() < 0.7:
        transition_argument.pop()
    arguments["transitions"] = transition_argument if varying else transition_argument[0]

    return ReferenceProblem(
        transitions=transitions,
        features=features,
        offset=broadcast_to_full_shape(arguments.get("offset", np.zeros(pair_shape))),
        allowed=allowed,
        reference=np.broadcast_to(arguments.get("reference", 1.0), pair_shape),
        terminal=terminal,
        start=arguments.get("start"),
        horizon=horizon,
        discount=discount,
        temperature=options["temperature"],
        theta=rng.uniform(-1, 1, feature_count),
        arguments=arguments,
    )


def _draw_distributions(rng, support):
    """Return random distributions over the last axis, each on a random subset of `support`."""
    draws = rng.uniform(0.1, 1, support.shape) * support
    draws *= (draws > 0.35) | (draws == draws.max(-1, keepdims=True))
    return draws / draws.sum(-1, keepdims=True)


def _draw_transitions(rng, is_allowed, terminal, dynamics, is_proper):
    """Return (S, A, S) transitions; with `is_proper`, every policy reaches a terminal state."""
    states = np.arange(len(terminal))
    support = np.ones((*is_allowed.shape, len(terminal)), bool)
    if dynamics == "successors" and is_proper:
        support &= (states > states[:, None, None]) | terminal
    rows = _draw_distributions(rng, support)
    if dynamics == "successors":
        rows = np.eye(len(terminal))[rows.argmax(-1)]
    elif is_proper:
        termination_probability = rng.uniform(0.3, 0.6, (*is_allowed.shape, 1))
        rows = (1 - termination_probability) * rows + termination_probability * terminal
    return rows * is_allowed[..., None]


def _convert_transitions(transitions, dynamics):
    if dynamics == "successors":
        return np.where(transitions.any(-1), transitions.argmax(-1), -1)
    if dynamics == "sparse":
        return sparse.csr_array(transitions.reshape(-1, len(transitions)))
    return transitions.copy()


SEED_STRATEGY = st.integers(0, 2**32 - 1)


def generate_problems(termination_kinds=FINITE_HORIZON_KINDS + INFINITE_HORIZON_KINDS, **fixed):
    """Return a strategy for random small problems with some options fixed."""
    return st.builds(
        lambda seed, ending: make_random_problem(seed, ending=ending, **fixed),
        SEED_STRATEGY,
        st.sampled_from(termination_kinds),
    )


@st.composite
def generate_sampled_problems(
    draw, count, termination_kinds=FINITE_HORIZON_KINDS + INFINITE_HORIZON_KINDS, **fixed
):
    """Draw a problem and `count` episodes of it, possibly censored, late, weighted or clustered."""
    problem = draw(generate_problems(termination_kinds, **fixed))
    kinds = {kind: draw(st.booleans()) for kind in ("censored", "late", "weighted", "clustered")}
    return problem, problem.draw_sample(draw(SEED_STRATEGY), count, **kinds)
