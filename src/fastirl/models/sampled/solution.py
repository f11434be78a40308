"""The soft-optimal behavior of a sampled model at one theta: its draws, reweighted."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import override

import numpy as np
import pandas as pd

from fastirl.base.conventions import OVERFLOW_MESSAGE
from fastirl.base.diagnostics import Divergences
from fastirl.base.prediction import Jvp, KeyColumns, Outcomes
from fastirl.base.solution import DifferentiableSolution
from fastirl.demonstrations import Demonstrations
from fastirl.models.sampled.draws import TiltedDistribution
from fastirl.models.sampled.spec import SampledSpec
from fastirl.utils.arrays import Floats, make_rng, validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import Seed

# With fewer effective draws per start, the most extreme draws dominate every mean.
_MIN_EFFECTIVE_SAMPLE_SIZE = 10
_JVP_BATCH_SIZE = 8  # directions per pass over the draws


class SampledSolution(DifferentiableSolution):
    """The values and the policy of a `Sampled` model at one theta.

    Starts have equal weights or, in the solution of a fit, their observed shares.

    Attributes
    ----------
    theta : (d,) array
        The coefficients.
    """

    def __init__(self, spec: SampledSpec, theta: Floats) -> None:
        self.theta, self.spec = theta, spec
        self._unchecked_distribution = spec.draws.compute_tilted_distribution(theta)
        if not np.isfinite(self._unchecked_distribution.values).all():
            raise InputError(OVERFLOW_MESSAGE)

    @cached_property
    def distribution(self) -> TiltedDistribution:
        # Unlike `policy`, expectations need an effective sample size large enough to estimate them.
        weights, draws = self.spec.start_probabilities, self.spec.draws
        mean_ess = self._unchecked_distribution.compute_harmonic_mean_ess(weights)
        if (
            mean_ess < _MIN_EFFECTIVE_SAMPLE_SIZE
            and 10 * mean_ess
            < draws.build_uniform_distribution().compute_harmonic_mean_ess(weights)
        ):
            raise InputError(
                f"At this theta there are too few effective draws ({mean_ess:.1f} per start, below "
                f"{_MIN_EFFECTIVE_SAMPLE_SIZE}) to estimate values and divergences. Draw from a "
                "policy closer to that of this theta, and pass `log_weights`."
            )
        return self._unchecked_distribution

    @cached_property
    def values(self) -> pd.Series:
        """(start_count,): the soft value of each start, in units of reward."""
        scaled_values = self.distribution.values + self.spec.draws.centers @ self.theta
        return pd.Series(
            self.spec.temperature * scaled_values, self.spec.starts.array, name="value"
        )

    @cached_property
    def policy(self) -> Floats:
        """(draws,) or (starts, draws), as in the input: each draw's probability given its start."""
        return self._restore_input_order(self._unchecked_distribution.probabilities).reshape(
            self.spec.shape
        )

    @cached_property
    def effective_sample_size(self) -> pd.Series:
        """(start_count,): the number of equally weighted draws with the same precision."""
        return pd.Series(
            self._unchecked_distribution.effective_sample_sizes,
            self.spec.starts.array,
            name="draws",
            copy=True,
        )

    @cached_property
    def objective(self) -> float:
        """J*: the mean soft value of the starts, in units of reward."""
        return float(self.spec.start_probabilities @ self.values.to_numpy())

    @cached_property
    def gradient(self) -> Floats:
        """(d,): the gradient of `objective`, which is the expected feature totals."""
        spec = self.spec
        return (
            spec.temperature
            * spec.start_probabilities
            @ (self.distribution.means + spec.draws.centers)
        )

    @cached_property
    def hessian(self) -> Floats:
        """(d, d): the Hessian of `objective` in theta."""
        return self.spec.temperature * self.distribution.sum_covariances(
            self.spec.start_probabilities
        )

    def simulate(self, episodes: int, *, seed: Seed, steps: int | None = None) -> Demonstrations:
        """Sample starts and, for each, one of its draws according to `policy`.

        Parameters
        ----------
        episodes : int
            The number of episodes.
        seed : int, Generator or None
            The source of randomness.
        steps : None
            Not supported, since a draw is a whole trajectory.

        Returns
        -------
        Demonstrations
            In the form that `Sampled.demonstrations` returns.
        """
        if steps is not None:
            raise InputError(
                "A draw is a whole trajectory, which cannot be truncated. Omit `steps`."
            )
        spec = self.spec
        episode_count = validate_integer(episodes, "episodes", minimum=1)
        check_memory(
            32 * episode_count * (len(spec.names) + 2),
            "Simulating these episodes",
            "Request fewer episodes.",
        )
        probabilities = self.distribution.probabilities * spec.start_probabilities.repeat(
            spec.draws.draw_counts
        )
        rows = make_rng(seed).choice(len(probabilities), episode_count, p=probabilities)
        starts = spec.starts.array[spec.draws.start_indices[rows]]
        return Demonstrations(starts[:, None], spec.totals[spec.sort_order[rows], None])

    def _compute_policy_jvp(self, reward_change: Floats) -> Floats:
        """Return the derivative of `policy`, flat, along `reward_change`: (M,), sorted by start."""
        probabilities = self._unchecked_distribution.probabilities
        draws = self.spec.draws
        means = np.add.reduceat(probabilities * reward_change, draws.offsets[:-1])
        advantages = reward_change - means.repeat(draws.draw_counts)
        return self._restore_input_order(probabilities * advantages)

    def _restore_input_order(self, sorted_values: Floats) -> Floats:
        values = np.empty(len(sorted_values))
        values[self.spec.sort_order] = sorted_values
        return values


def compute_draw_divergences(
    a: TiltedDistribution, b: TiltedDistribution, start_probabilities: Floats
) -> Divergences:
    """Return the divergences between two distributions over the same draws."""
    weights = start_probabilities.repeat(a.draws.draw_counts)

    def compute_kl(p: TiltedDistribution, q: TiltedDistribution) -> float:
        mass = weights * p.probabilities
        log_ratios = p.log_probabilities[mass > 0] - q.log_probabilities[mass > 0]
        return max(float(mass[mass > 0] @ log_ratios), 0.0)

    hellinger = weights @ (np.sqrt(a.probabilities) - np.sqrt(b.probabilities)) ** 2
    return Divergences(compute_kl(a, b), compute_kl(b, a), float(hellinger))


class SampledOutcomes(Outcomes):
    """Each draw's probability and reward, each feature's expected total, and the soft value."""

    ranges = frozendict(policy="probability", rewards="real", totals="real", welfare="real")

    def __init__(self, solution: SampledSolution) -> None:
        self._solution, self.spec = solution, solution.spec

    @override
    def get_keys(self, name: str) -> KeyColumns:
        if name in ("policy", "rewards"):
            return {
                "start": self.spec.draw_start_labels,
                "draw": np.arange(len(self.spec.sort_order)),
            }
        return {"feature": np.array(self.spec.names, object)} if name == "totals" else {}

    @override
    def compute_values(self, name: str) -> Floats:
        if name == "policy":
            return self._solution.policy.ravel()
        if name == "rewards":
            return self.spec.totals @ self._solution.theta
        return self._solution.gradient if name == "totals" else np.array([self._solution.objective])

    @override
    def get_jvp(self, name: str) -> Jvp:
        return partial(self._compute_jvp, name)

    def _compute_jvp(self, name: str, directions: Floats) -> Iterator[Floats]:
        solution, spec = self._solution, self.spec
        if name in ("totals", "welfare"):
            derivative = solution.hessian if name == "totals" else solution.gradient[:, None]
            yield from directions.T @ derivative
            return
        for first in range(0, directions.shape[1], _JVP_BATCH_SIZE):
            batch = directions[:, first : first + _JVP_BATCH_SIZE].T
            if name == "rewards":
                yield from batch @ spec.totals.T
            else:
                yield from map(solution._compute_policy_jvp, batch @ spec.draws.totals.T)
