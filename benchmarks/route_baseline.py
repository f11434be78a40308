"""Link size and nested recursive logit as a skilled user would fit them with SciPy.

It finds one fill-reducing ordering, and reuses it and the matrix's structure in every `splu`. Link
sizes come from one factorization and are stored. Nested values start from a first-order prediction.
Newton's method has exact Hessians, and the errors are the sandwich by trip. It reads the tables of
a network given as turns, and shares no code with fastirl.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]

_OPTIONS = {"diag_pivot_thresh": 0.0, "relax": 1, "panel_size": 1}


class Terms(NamedTuple):
    """A log-likelihood, each trip's score, and the negative Hessian."""

    log_likelihood: float
    scores: Floats
    hessian: Floats


class Result(NamedTuple):
    """The estimate, its sandwich errors, and the number of evaluations."""

    theta: Floats
    errors: Floats
    log_likelihood: float
    evaluation_count: int


class RouteBaseline:
    """Trips in the turn network of `directory`, with links renumbered in elimination order."""

    def __init__(self, directory: Path, features: Sequence[str], trips: pd.DataFrame) -> None:
        turns = pd.read_csv(directory / "turns.csv")
        self.size = size = int(turns[["from_link", "to_link"]].to_numpy().max()) + 1
        pattern = sparse.csc_array((np.ones(len(turns)), (turns.from_link, turns.to_link)))
        dominant = sparse.csc_array(sparse.eye_array(size) * 100 - pattern)
        self.ranks = splu(dominant, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).perm_c
        turns = turns.assign(tail=self.ranks[turns.from_link], head=self.ranks[turns.to_link])
        turns = turns.sort_values(["tail", "head"])
        self.tails, self.heads = (turns[name].to_numpy(np.int64) for name in ("tail", "head"))
        self.features = turns[list(features)].to_numpy(float)
        indices = np.arange(len(turns))
        self.sum_by_tail = sparse.csr_array((np.ones(len(turns)), (self.tails, indices)))
        self._matrix = sparse.csc_array((indices + 2.0, (self.tails, self.heads)), (size, size))
        self._matrix = sparse.csc_array(self._matrix + sparse.eye_array(size))
        self._sources = self._matrix.data.astype(np.int64) - 1
        stops = pd.read_csv(directory / "destinations.csv").groupby("destination")["link"]
        self.stops = {key: self.ranks[links.to_numpy()] for key, links in stops}
        self.routes: list[tuple[int, Ints, Ints]] = []
        for (_, destination), links in trips.groupby(["trip", "destination"])["link"]:
            states = self.ranks[links.to_numpy()].astype(np.int64)
            edges = np.searchsorted(self.tails * size + self.heads, states[:-1] * size + states[1:])
            self.routes.append((destination, states, edges))

    def fit_link_size(self, base: Floats, start: Floats) -> Result:
        """Fit the features and link size at `base`, from the plain estimate `start`."""
        pairs = self._group_routes(lambda destination, states: (destination, int(states[0])))
        factors, link_sizes = self._factorize_system(np.exp(self.features @ base)), {}
        for destination, origin in pairs:
            z = factors.solve(self._build_indicator(self.stops[destination]))
            link_sizes[destination, origin] = (
                factors.solve(self._build_indicator(origin), "T") * z / z[origin]
            )

        def evaluate(theta: Floats) -> Terms | None:
            total, scores = 0.0, np.zeros((len(self.routes), len(theta)))
            hessian, shared = np.zeros((len(theta),) * 2), self.features @ theta[:-1]
            x = np.column_stack([self.features, shared])
            for (destination, origin), trips in pairs.items():
                x[:, -1] = link_sizes[destination, origin][self.heads]
                rewards = shared + theta[-1] * x[:, -1]
                factors = self._factorize_system(weights := np.exp(rewards))
                z = factors.solve(self._build_indicator(self.stops[destination]))
                if not z.min() > 0:
                    return None
                dz = factors.solve(self.sum_by_tail @ (x * (weights * z[self.heads])[:, None]))
                y = factors.solve(self._build_indicator(origin), "T") / z[origin]
                weighted, mean = x.T * (y[self.tails] * weights), dz[origin] / z[origin]
                cross = weighted @ dz[self.heads]
                second = weighted * z[self.heads] @ x + cross + cross.T
                hessian += len(trips) * (second - np.outer(mean, mean))
                for trip in trips:
                    edges = self.routes[trip][2]
                    total += rewards[edges].sum() - np.log(z[origin])
                    scores[trip] = x[edges].sum(axis=0) - mean
            return Terms(total, scores, hessian)

        return _maximize_likelihood(evaluate, np.append(start, 0.0))

    def fit_nested(self, attributes: Floats, start: Floats) -> Result:
        """Fit the features and the scale's `attributes`, (link_count, k), from `start`."""
        destinations = self._group_routes(lambda destination, _: (destination,))
        count, factors = len(start), self._factorize_system(np.exp(self.features @ start))
        s = np.zeros((self.size, count + attributes.shape[1]))
        s[self.ranks, count:] = attributes
        x = np.pad(self.features, ((0, 0), (0, attributes.shape[1])))
        start = np.pad(start, (0, attributes.shape[1]))
        previous = {
            key: (start, np.log(factors.solve(self._build_indicator(self.stops[key[0]]))), 0 * s)
            for key in destinations
        }
        tails, heads, tail_attributes = self.tails, self.heads, s[self.tails]

        def evaluate(theta: Floats) -> Terms | None:
            total, scores = 0.0, np.zeros((len(self.routes), len(theta)))
            hessian, rewards, scales = np.zeros((len(theta),) * 2), x @ theta, np.exp(s @ theta)
            for key, trips in destinations.items():
                stops, (old_theta, values, gradients) = self.stops[key[0]], previous[key]
                values = values + gradients @ (theta - old_theta)
                if (solution := self._solve_nested(rewards, scales, stops, values)) is None:
                    return None
                factors, logs, stop_logs = solution
                probabilities = np.exp(logs)
                entropy = -self.sum_by_tail @ (probabilities * logs)
                entropy[stops] -= np.exp(stop_logs) * stop_logs
                means = self.sum_by_tail @ (x * probabilities[:, None])
                gradients = factors.solve(means + s * (scales * entropy)[:, None])
                previous[key] = theta, values, gradients
                dlogs = (x + gradients[heads] - gradients[tails]) / scales[tails, None]
                dlogs -= tail_attributes * logs[:, None]
                stop_dlogs = -gradients[stops] / scales[stops, None] - s[stops] * stop_logs[:, None]
                sources = np.zeros(self.size)
                for trip in trips:
                    _, states, edges = self.routes[trip]
                    stop = np.flatnonzero(stops == states[-1])
                    trip_logs = np.append(logs[edges], stop_logs[stop])
                    trip_dlogs = np.vstack([dlogs[edges], stop_dlogs[stop]])
                    total, scores[trip] = total + trip_logs.sum(), trip_dlogs.sum(axis=0)
                    cross = s[states].T @ (trip_dlogs + s[states] * trip_logs[:, None] / 2)
                    hessian += cross + cross.T
                    np.add.at(sources, states, 1 / scales[states])
                    np.add.at(sources, states[1:], -1 / scales[states[:-1]])
                adjoint = factors.solve(sources, "T") * scales
                hessian += dlogs.T * (adjoint[tails] * probabilities) @ dlogs
                hessian += stop_dlogs.T * (adjoint[stops] * np.exp(stop_logs)) @ stop_dlogs
                hessian += s.T * (adjoint * entropy) @ s
            return Terms(total, scores, hessian)

        return _maximize_likelihood(evaluate, start)

    def _solve_nested(
        self, rewards: Floats, scales: Floats, stops: Ints, values: Floats
    ) -> tuple[SuperLU, Floats, Floats] | None:
        """Update `values`; return the factors and the log-probabilities of turns and stops."""
        tail_scales = scales[self.tails]
        for _ in range(30):
            logs = (rewards + values[self.heads] - values[self.tails]) / tail_scales
            weights, stop_logs = np.exp(logs), -values[stops] / scales[stops]
            totals = self.sum_by_tail @ weights
            totals[stops] += np.exp(stop_logs)
            if not np.isfinite(residuals := scales * np.log(totals)).all():
                return None
            factors = self._factorize_system(weights / totals[self.tails])
            if np.abs(residuals).max() < 1e-9:
                return factors, logs, stop_logs
            values += factors.solve(residuals)
        return None

    def _factorize_system(self, weights: Floats) -> SuperLU:
        self._matrix.data = np.append(1.0, -weights)[self._sources]
        return splu(self._matrix, "NATURAL", **_OPTIONS, options={"SymmetricMode": True})

    def _build_indicator(self, states: Ints | int) -> Floats:
        indicator = np.zeros(self.size)
        indicator[states] = 1.0
        return indicator

    def _group_routes[Key](self, get_key: Callable[[int, Ints], Key]) -> dict[Key, list[int]]:
        groups: dict[Key, list[int]] = {}
        for trip, (destination, states, _) in enumerate(self.routes):
            groups.setdefault(get_key(destination, states), []).append(trip)
        return groups


def _maximize_likelihood(evaluate: Callable[[Floats], Terms | None], theta: Floats) -> Result:
    """Run Newton's method with step halving, and BHHH steps where the Hessian is indefinite."""
    terms, evaluation_count = evaluate(theta), 1
    assert terms is not None
    while True:
        gradient, outer = terms.scores.sum(axis=0), terms.scores.T @ terms.scores
        is_definite = np.linalg.eigvalsh(terms.hessian)[0] > 0
        step = np.linalg.solve(terms.hessian if is_definite else outer, gradient)
        if gradient @ step < 1e-6:
            inverse = np.linalg.inv(terms.hessian)
            errors = np.sqrt((inverse @ outer @ inverse).diagonal())
            return Result(theta + step, errors, terms.log_likelihood, evaluation_count)
        while True:
            with np.errstate(all="ignore"):
                trial, evaluation_count = evaluate(theta + step), evaluation_count + 1
            if trial is not None and trial.log_likelihood > terms.log_likelihood:
                break
            step /= 2
        theta, terms = theta + step, trial
