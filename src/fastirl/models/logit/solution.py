"""The behavior of a logit model at one theta, and its tables of predictions.

A case's value, log sum_j exp(utility[j]), is its expected maximum utility up to a constant. Welfare
is the weighted mean of the values: the log-sum measure of Small and Rosen (1981).
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import override

import numpy as np

from fastirl.base.conventions import OVERFLOW_MESSAGE, validate_max_steps
from fastirl.base.prediction import Jvp, KeyColumns, Outcomes, ValueRange
from fastirl.data.episodes import Episodes
from fastirl.models.logit.cases import Cases
from fastirl.models.logit.loss import compute_choice_probabilities
from fastirl.models.logit.spec import LogitSpec
from fastirl.utils.arrays import Floats, concatenate_ranges, make_rng, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Seed


class LogitSolution:
    """The choice probabilities at `theta`, for N cases and A actions in the model's order."""

    def __init__(self, spec: LogitSpec, theta: Floats) -> None:
        self.spec, self.theta, first_rows = spec, theta, spec.sets.offsets[:-1]
        with np.errstate(all="ignore"):
            self.probabilities, utilities, log_totals = compute_choice_probabilities(
                spec.features, spec.sets.offsets, theta, first_rows
            )
            self.values = spec.features[first_rows, : len(theta)] @ theta - utilities + log_totals
            """(N,): each case's log-sum."""
        if not np.isfinite(self.values).all():
            raise InputError(OVERFLOW_MESSAGE)

    @cached_property
    def policy(self) -> Floats:
        """(N, A): the probability of each action; 0 where it is not available."""
        sets = self.spec.sets
        size = 8 * len(sets.cases) * len(sets.actions)
        check_memory(size, "A table of all cases and actions", "Use `fit.predict()`.")
        policy = np.zeros((len(sets.cases), len(sets.actions)))
        policy[sets.case_indices, sets.action_indices] = self.probabilities
        return policy

    @property
    def objective(self) -> float:
        """The weighted mean of `values`."""
        return float(self.spec.sets.case_shares @ self.values)

    def simulate(
        self, episodes: int | None = None, *, seed: Seed, steps: int | None = None
    ) -> Cases:
        """Draw choices.

        Parameters
        ----------
        episodes : int, optional
            The number of cases to sample by weight, with replacement. By default there is one
            choice in each of the model's cases, which keeps its weight and its cluster.
        seed : int, Generator or None
            The source of randomness.
        steps : int, optional
            A limit on an episode's decisions, which a single choice always meets.

        Returns
        -------
        Demonstrations
            `to_table` gives the long table.
        """
        validate_max_steps(steps, 1)
        sets, rng, cases = self.spec.sets, make_rng(seed), None
        if episodes is not None:
            count = validate_integer(episodes, "episodes", minimum=1)
            check_memory(50 * count * sets.sizes.mean(), "Simulating", "Simulate fewer cases.")
            cases = rng.choice(len(sets.cases), count, p=sets.case_shares)
        selection = slice(None) if cases is None else cases
        first_rows, sizes = sets.offsets[:-1][selection], sets.sizes[selection]
        # The largest p / Exp(1) is a draw from p (the Gumbel-max trick).
        rows, starts = concatenate_ranges(first_rows, sizes), np.cumsum(sizes) - sizes
        keys = self.probabilities[rows] / rng.exponential(size=len(rows))
        is_largest = keys == np.maximum.reduceat(keys, starts).repeat(sizes)
        chosen_rows = np.maximum.reduceat(np.where(is_largest, rows, -1), starts)
        return Cases.from_choices(self.spec, chosen_rows, cases)


class LogitOutcomes(Outcomes):
    """The tables of a `LogitSolution`."""

    ranges: Mapping[str, ValueRange] = frozendict(
        policy="probability",
        rewards="real",
        occupancy="positive",
        shares="probability",
        values="real",
        welfare="real",
    )

    def __init__(self, solution: LogitSolution) -> None:
        self._solution, self._sets = solution, solution.spec.sets
        self._features = solution.spec.features[:, : len(solution.theta)]

    @override
    def get_keys(self, name: str) -> KeyColumns:
        sets = self._sets
        match name:
            case "welfare":
                return {}
            case "shares":
                return {"action": sets.actions.array}
            case "values":
                return {"case": sets.cases.array}
        cases, actions = sets.cases.array, sets.actions.array
        return {"case": cases[sets.case_indices], "action": actions[sets.action_indices]}

    @override
    def compute_values(self, name: str) -> Floats:
        solution = self._solution
        if name == "rewards":
            return self._features @ solution.theta
        return self._aggregate(name, solution.probabilities, solution.values)

    @override
    def compute_subgroup_values(
        self, name: str, episodes: Episodes, population: Episodes
    ) -> Floats:
        sets, solution, is_included = self._sets, self._solution, population.weights > 0
        states = population.state_sequences
        cases = (
            states.entries
            if states.labels is sets.cases
            else sets.cases.find_indices(states.labeled_entries)
        )
        cases = cases[states.offsets[:-1]]
        factors = np.ones(len(sets.cases))
        is_included &= cases >= 0
        factors[cases[is_included]] = (
            episodes.weights[is_included] / population.weights[is_included]
        )
        if name == "rewards":
            return self.compute_values(name) * factors.repeat(sets.sizes)
        probabilities = solution.probabilities * factors.repeat(sets.sizes)
        return self._aggregate(name, probabilities, solution.values * factors)

    @override
    def get_jvp(self, name: str) -> Jvp:
        sets, probabilities = self._sets, self._solution.probabilities

        def compute_jvp(directions: Floats) -> Iterator[Floats]:
            for direction in directions.T:
                utilities = self._features @ direction
                if name == "rewards":
                    yield utilities
                    continue
                origins = utilities[sets.offsets[:-1]]
                utilities -= origins.repeat(sets.sizes)
                means = np.add.reduceat(probabilities * utilities, sets.offsets[:-1])
                changes = probabilities * (utilities - means.repeat(sets.sizes))
                yield self._aggregate(name, changes, origins + means)

        return compute_jvp

    def _aggregate(self, name: str, probabilities: Floats, values: Floats) -> Floats:
        """Return a table, which is linear in the probabilities, (R,), and the values, (N,)."""
        sets = self._sets
        match name:
            case "policy":
                return probabilities
            case "values":
                return values
            case "welfare":
                return np.array([sets.case_shares @ values])
        occupancy = probabilities * sets.case_shares.repeat(sets.sizes)
        if name == "occupancy":
            return occupancy
        return np.bincount(sets.action_indices, occupancy, len(sets.actions))
