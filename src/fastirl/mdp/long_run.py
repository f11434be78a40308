"""The long-run frequency of each state-action pair, in an MDP whose episodes never end.

It is the limit of the undiscounted time average from a start distribution, so the chain may be
periodic and may have several closed classes. By renewal theory, with one *renewal state* per class,

    long-run frequency of s = P(entering the class of s) * x(s) / (the sum of x over that class),

where x is the expected number of visits between two visits to the renewal state. Both factors need
only the system I - P_policy over the other states, and so do their derivatives in the policy.
"""

import numpy as np
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from fastirl.mdp import reachability
from fastirl.mdp.dynamics import Dynamics
from fastirl.mdp.infinite_horizon import InfiniteHorizonSolver
from fastirl.mdp.linear_solvers import PolicyLinearSystem
from fastirl.mdp.transitions import to_scipy_csr
from fastirl.utils.arrays import Bools, Floats, Ints
from fastirl.utils.exceptions import InputError

# Each class's most visited state at this discount is its renewal state, to keep x well scaled.
_SELECTION_DISCOUNT = 1 - 1e-8
# With more expected visits before a renewal, rounding error exceeds about 1e-4 of the result.
_MAX_VISIT_COUNT = 1e12
_SLOW_MIXING_MESSAGE = (
    f"Under this policy, leaving some states takes over {_MAX_VISIT_COUNT:.0e} steps on average, "
    "so the long-run shares cannot be computed. Use `shares`, or simulate `solution`."
)


class LongRunOccupancy:
    """The long-run frequencies under a stationary `policy`, (1, S, A), from `start`, (S,).

    Raises `InputError` if the chain mixes too slowly for double precision.
    """

    def __init__(self, dynamics: Dynamics, policy: Floats, start: Floats) -> None:
        self._policy = policy[0]
        self._transitions = to_scipy_csr(dynamics.transitions, len(start))
        self.is_reachable, classes = _find_closed_classes(self._transitions, self._policy, start)
        self._recurrent_states = np.flatnonzero(classes >= 0)
        self._classes = classes[self._recurrent_states]
        self._renewal_states = self._select_renewal_states(dynamics, policy, classes >= 0)
        # A single class is entered with probability 1, so transient states do not matter.
        has_one_class = len(self._renewal_states) == 1
        self._is_active = classes >= 0 if has_one_class else self.is_reachable.copy()
        self._is_active[self._renewal_states] = False
        self._solver = None
        if len(states := np.flatnonzero(self._is_active).astype(np.uint32)):
            self._solver = PolicyLinearSystem(dynamics, states, 1.0, None).build_solver(policy)
            if self._solver is None:
                raise InputError(_SLOW_MIXING_MESSAGE)

        is_renewal = np.bincount(self._renewal_states, minlength=len(start)).astype(float)
        self._cycle_visits = is_renewal + self._count_visits(self._compute_inflow(is_renewal))
        self._entry_visits = np.zeros(len(start)) if has_one_class else self._count_visits(start)
        if not np.abs([self._cycle_visits, self._entry_visits]).max() < _MAX_VISIT_COUNT:
            raise InputError(_SLOW_MIXING_MESSAGE)
        entry_probabilities = start + self._compute_inflow(self._entry_visits)
        class_probabilities = 1.0 if has_one_class else entry_probabilities[self._renewal_states]
        self._cycle_lengths = self._sum_by_class(self._cycle_visits)
        self._renewal_rates = class_probabilities / self._cycle_lengths
        self._state_frequencies = self._scale_by_class(self._cycle_visits, self._renewal_rates)

    @property
    def frequencies(self) -> Floats:
        """(S, A): the long-run frequency of each pair."""
        return np.maximum(self._state_frequencies, 0.0)[:, None] * self._policy

    def compute_jvp(self, policy_jvp: Floats) -> Floats:
        """Return the derivative of `frequencies`, given that of the policy; both are (S, A)."""
        cycle_jvp = self._count_visits(self._compute_inflow(self._cycle_visits, policy_jvp))
        rate_jvp = -self._renewal_rates * self._sum_by_class(cycle_jvp)
        if self._entry_visits.any():
            inflow = self._compute_inflow(self._entry_visits, policy_jvp)
            inflow += self._compute_inflow(self._count_visits(inflow))
            rate_jvp += inflow[self._renewal_states]
        state_jvp = self._scale_by_class(cycle_jvp, self._renewal_rates)
        state_jvp += self._scale_by_class(self._cycle_visits, rate_jvp / self._cycle_lengths)
        return state_jvp[:, None] * self._policy + self._state_frequencies[:, None] * policy_jvp

    def _select_renewal_states(
        self, dynamics: Dynamics, policy: Floats, is_recurrent: Bools
    ) -> Ints:
        solver = InfiniteHorizonSolver(dynamics, is_recurrent[None], _SELECTION_DISCOUNT)
        visits = solver.evaluate_policy(policy).compute_occupancy(
            is_recurrent[None] * 1.0, np.zeros(policy.shape)
        )
        order = np.argsort(-visits[0, self._recurrent_states], kind="stable")
        return self._recurrent_states[order[np.unique(self._classes[order], return_index=True)[1]]]

    def _compute_inflow(self, visits: Floats, policy: Floats | None = None) -> Floats:
        """Return the arrivals, (S,), one step after `visits`, (S,), under `policy` or the own."""
        policy = self._policy if policy is None else policy
        return (visits[:, None] * policy).ravel() @ self._transitions

    def _count_visits(self, sources: Floats) -> Floats:
        """Return the expected visits, (S,), from `sources` until a renewal state is entered."""
        if self._solver is None:
            return np.zeros(len(sources))
        return self._solver.solve(sources * self._is_active, "T") * self._is_active

    def _sum_by_class(self, values: Floats) -> Floats:
        return np.bincount(self._classes, values[self._recurrent_states]).astype(float)

    def _scale_by_class(self, values: Floats, factors: Floats) -> Floats:
        """Return `values`, (S,), times each class's factor; 0 in transient states."""
        scales = np.zeros(len(values))
        scales[self._recurrent_states] = factors[self._classes]
        return values * scales


def _find_closed_classes(
    transitions: sparse.csr_array, policy: Floats, start: Floats
) -> tuple[Bools, Ints]:
    """Return the reachable states, and each one's closed class or else -1; both are (S,)."""
    entries = transitions.tocoo()
    is_possible = policy.ravel()[entries.row] * entries.data > 0
    tails, heads = entries.row[is_possible] // policy.shape[1], entries.col[is_possible]
    graph = sparse.csr_array((np.ones(len(tails)), (tails, heads)), shape=(len(start),) * 2)
    is_reachable = reachability.find_reachable_nodes(
        graph.indptr.astype(np.uint32), graph.indices.astype(np.uint32), start > 0
    )[0]
    component_count, components = connected_components(graph, connection="strong")
    is_closed = np.bincount(components[is_reachable], minlength=component_count) > 0
    is_closed[components[tails[components[tails] != components[heads]]]] = False
    return is_reachable, np.where(is_closed, is_closed.cumsum() - 1, -1)[components]
