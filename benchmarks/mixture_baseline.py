"""A mixture in vectorized NumPy: EM with one scoring step in each M-step, and then BFGS."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import minimize

from benchmarks.problem import Floats, Ints

# EM ends after this many iterations, or when one gains less than this many nats.
MAX_EM_ITERATIONS, MIN_EM_GAIN = 30, 0.1
GRADIENT_TOLERANCE = 1e-3


class TypeTerms(NamedTuple):
    """One type at one theta."""

    log_likelihoods: Floats
    """(people,)."""
    scores: Floats
    """(people, d)."""
    compute_information: Callable[[Floats], Floats]
    """Maps the people's weights to the (d, d) information."""


type TypeModel = Callable[[Floats], TypeTerms]


def make_logit(features: Floats, choices: Ints, people: Ints) -> TypeModel:
    """`features` is (actions, cases, d); `choices` and `people` are (cases,)."""
    cases = np.arange(len(choices))
    by_person = sparse.csr_array((np.ones(len(cases)), (people, cases)))
    observed, rows = by_person @ features[choices, cases], features.reshape(-1, features.shape[2])

    def evaluate(theta: Floats) -> TypeTerms:
        probabilities, values = _compute_softmax((rows @ theta).reshape(features.shape[:2]))
        means = np.einsum("ac,acd->cd", probabilities, features)

        def compute_information(weights: Floats) -> Floats:
            weights = weights[people]
            return (rows.T * (probabilities * weights).ravel()) @ rows - (means.T * weights) @ means

        log_likelihoods = observed @ theta - by_person @ values
        return TypeTerms(log_likelihoods, observed - by_person @ means, compute_information)

    return evaluate


def make_careers(table: pd.DataFrame, horizon: int = 50, discount: float = 0.95) -> TypeModel:
    """Return the model of `fastirl.datasets.careers`, solved by backward induction."""
    choice, state = np.indices((5, 70))
    schooling, previous = state // 5 + 7, state % 5
    is_school = choice == 0
    offsets = np.where(is_school & (schooling == 20), -1e30, 0.0)
    successors = np.minimum(schooling + is_school - 7, 13) * 5 + choice
    columns = [choice == code for code in (0, 2, 3, 4)]
    columns += [choice == previous, is_school & (schooling >= 12), (choice == 2) * (schooling - 12)]
    features = np.stack(columns, axis=2).astype(float)
    step_count = int(table["period"].max()) + 1
    states = (table["schooling"] - 7) * 5 + table["previous_choice"]
    cells = (table["period"] * 5 + table["choice"]) * 70 + states
    people = pd.factorize(table["person"])[0]
    counts = sparse.csr_array(
        (np.ones(len(table)), (people, cells)), (people.max() + 1, step_count * 350)
    )

    def evaluate(theta: Floats) -> TypeTerms:
        rewards, values, gradients = features @ theta + offsets, np.zeros(70), np.zeros((70, 7))
        log_policy, advantages = np.empty((step_count, 5, 70)), np.empty((step_count, 5, 70, 7))
        for step in reversed(range(horizon)):
            q_values = rewards + discount * values[successors]
            q_gradients = features + discount * gradients[successors]
            policy, values = _compute_softmax(q_values)
            gradients = np.einsum("as,asd->sd", policy, q_gradients)
            if step < step_count:
                log_policy[step], advantages[step] = q_values - values, q_gradients - gradients
        rows = advantages.reshape(-1, 7)

        def compute_information(weights: Floats) -> Floats:
            visits = (weights @ counts).reshape(log_policy.shape).sum(axis=1, keepdims=True)
            return (rows.T * (visits * np.exp(log_policy)).ravel()) @ rows

        return TypeTerms(counts @ log_policy.ravel(), counts @ rows, compute_information)

    return evaluate


def fit_mixture(model: TypeModel, columns: Sequence[Ints], starts: Sequence[Floats]) -> float:
    """Return the best log-likelihood of two types. The last coefficient is the share's logit."""

    def run_e_step(theta: Floats) -> tuple[float, Floats, Floats, list[TypeTerms]]:
        terms = [model(theta[indices]) for indices in columns]
        log_shares = np.array([0.0, theta[-1]]) - np.logaddexp(0.0, theta[-1])
        joint = np.array([term.log_likelihoods for term in terms]) + log_shares[:, None]
        posteriors, totals = _compute_softmax(joint)
        gradient = np.zeros(len(theta))
        for indices, weights, term in zip(columns, posteriors, terms, strict=True):
            gradient[indices] += weights @ term.scores
        gradient[-1] = np.sum(posteriors[1] - np.exp(log_shares[1]))
        return float(totals.sum()), gradient, posteriors, terms

    def run_em(theta: Floats) -> Floats:
        value, gradient, posteriors, terms = run_e_step(theta)
        for _ in range(MAX_EM_ITERATIONS):
            information = 1e-6 * np.eye(len(theta))
            for indices, weights, term in zip(columns, posteriors, terms, strict=True):
                information[np.ix_(indices, indices)] += term.compute_information(weights)
            step, sizes = np.linalg.solve(information, gradient), posteriors.sum(axis=1) + 1e-9
            step[-1] = np.log(sizes[1] / sizes[0]) - theta[-1]
            while (trial := run_e_step(theta + step))[0] < value - 1e-9:
                step /= 2
            theta, gain = theta + step, trial[0] - value
            value, gradient, posteriors, terms = trial
            if gain < MIN_EM_GAIN:
                break
        return theta

    def compute_loss(theta: Floats) -> tuple[float, Floats]:
        value, gradient, _, _ = run_e_step(theta)
        return -value, -gradient

    options = {"gtol": GRADIENT_TOLERANCE}
    runs = (
        minimize(compute_loss, run_em(x), jac=True, method="BFGS", options=options) for x in starts
    )
    return max(-run.fun for run in runs)


def _compute_softmax(utilities: Floats) -> tuple[Floats, Floats]:
    """Return the softmax and the log-sum-exp over the first axis."""
    maxima = utilities.max(axis=0)
    exponentials = np.exp(utilities - maxima)
    totals = exponentials.sum(axis=0)
    return exponentials / totals, np.log(totals) + maxima
