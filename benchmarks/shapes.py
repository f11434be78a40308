"""Tabular problems of many shapes, most at two sizes.

Unless its name says otherwise, a shape has 5 actions with 5 random successors each, 30 steps, 1,000
episodes from random starts, and 8 state features with correlation 0.7 and scales from 1 to 10.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

import fastirl
from benchmarks.generators import GRID_DIRECTIONS, make_grid_transitions
from benchmarks.problem import Floats, Ints

FeatureGenerator = Callable[[int, int, np.random.Generator], tuple[Any, Floats]]


@dataclass(frozen=True)
class TabularCase:
    """The arguments of `Tabular`, the expert's coefficients, and its episodes."""

    arguments: dict[str, Any]
    theta: Floats
    states: Ints  # (n, T + 1)
    actions: Ints  # (n, T)


def build_model(case: TabularCase, **overrides: Any) -> fastirl.Tabular:
    return fastirl.Tabular(**case.arguments | overrides)


def build_demonstrations(case: TabularCase) -> fastirl.Demonstrations:
    return fastirl.Demonstrations(case.states, case.actions)


def make_correlated_features(
    state_count: int, _: int, rng: np.random.Generator, feature_count: int = 8
) -> tuple:
    feature_scales = np.geomspace(1, 10, feature_count)
    common_factor = rng.normal(size=(state_count, 1))
    independent_noise = rng.normal(size=(state_count, feature_count))
    theta = rng.normal(scale=0.6 / feature_count**0.5, size=feature_count) / feature_scales
    return feature_scales * (0.7**0.5 * common_factor + 0.3**0.5 * independent_noise), theta


def make_orthonormal_features(
    state_count: int, _: int, rng: np.random.Generator, feature_count: int = 8
) -> tuple:
    """The best case for L-BFGS."""
    basis = np.linalg.qr(
        np.column_stack([np.ones(state_count), rng.normal(size=(state_count, feature_count))])
    ).Q
    return basis[:, 1:] * state_count**0.5, rng.normal(
        scale=0.6 / feature_count**0.5, size=feature_count
    )


def make_radial_basis_features(state_count: int, _: int, rng: np.random.Generator) -> tuple:
    """Nine overlapping radial basis functions on a square grid."""
    side = round(state_count**0.5)
    indices = np.indices((side, side)).reshape(2, -1, 1) / side
    centers = np.indices((3, 3)).reshape(2, 1, -1) / 3 + 1 / 6
    return np.exp(-((indices - centers) ** 2).sum(axis=0) / 0.125), rng.normal(scale=0.3, size=9)


def make_one_hot_features(state_count: int, _: int, rng: np.random.Generator) -> tuple:
    return sparse.eye_array(state_count, format="csr"), rng.normal(scale=0.5, size=state_count)


def make_sparse_features(state_count: int, action_count: int, rng: np.random.Generator) -> tuple:
    """Each state-action pair has 3 of 5,000 indicators, whose frequencies span a factor of 30."""
    pair_count, weights = state_count * action_count, np.geomspace(1, 30, 5000)
    indices = (
        np.arange(pair_count).repeat(3),
        rng.choice(len(weights), 3 * pair_count, p=weights / weights.sum()),
    )
    table = sparse.csr_array((np.ones(3 * pair_count), indices), (pair_count, len(weights)))
    return table, rng.normal(scale=0.2, size=len(weights))


def make_random_transitions(
    state_count: int, action_count: int, rng: np.random.Generator
) -> sparse.csr_array:
    pair_count = state_count * action_count
    indices = np.arange(pair_count).repeat(5), rng.integers(state_count, size=5 * pair_count)
    return sparse.csr_array(
        (rng.dirichlet(np.ones(5), pair_count).ravel(), indices), (pair_count, state_count)
    )


def make_grid_shape_transitions(state_count: int, *_: Any) -> sparse.csr_array:
    return make_grid_transitions(round(state_count**0.5), ((0, 0), *GRID_DIRECTIONS))


def make_dense_transitions(state_count: int, action_count: int, rng: np.random.Generator) -> Floats:
    weights = rng.lognormal(sigma=3, size=(state_count, action_count, state_count))
    return weights / weights.sum(axis=2, keepdims=True)


def make_time_varying_transitions(
    state_count: int, action_count: int, rng: np.random.Generator
) -> list:
    return [make_random_transitions(state_count, action_count, rng) for _ in range(30)]


def make_case(
    state_count: int,
    *,
    action_count: int = 5,
    make_transitions: Callable[[int, int, np.random.Generator], Any] = make_random_transitions,
    make_features: FeatureGenerator = make_correlated_features,
    episode_count: int = 1000,
    step_count: int = 30,
    **options: float,
) -> TabularCase:
    """Generate a problem. With a `discount` it has no horizon, and episodes are truncated."""
    rng = np.random.default_rng(state_count)
    transitions = make_transitions(state_count, action_count, rng)
    features, theta = make_features(state_count, action_count, rng)
    horizon = None if "discount" in options else step_count
    arguments = {"transitions": transitions, "features": features, "horizon": horizon, **options}
    model = fastirl.Tabular(**arguments, start=np.full(state_count, 1 / state_count))
    demonstrations = model.solve(theta).simulate(
        episode_count, seed=rng, steps=None if horizon else step_count
    )
    return TabularCase(
        arguments, theta, np.array(demonstrations.states), np.array(demonstrations.actions)
    )


def _make_case_factories(
    name: str, *sizes: int, **shape: Any
) -> dict[str, Callable[[], TabularCase]]:
    return {f"{name}, {size:,} states": partial(make_case, size, **shape) for size in sizes}


SHAPES = {
    **_make_case_factories("default", 256, 16_384),
    **_make_case_factories(
        "radial basis features on a grid",
        4096,
        make_transitions=make_grid_shape_transitions,
        make_features=make_radial_basis_features,
    ),
    **_make_case_factories("orthonormal features", 4096, make_features=make_orthonormal_features),
    **_make_case_factories("100 actions", 256, 2048, action_count=100),
    **_make_case_factories(
        "200 features",
        512,
        4096,
        make_features=partial(make_correlated_features, feature_count=200),
    ),
    **_make_case_factories(
        "5,000 sparse features", 4096, make_features=make_sparse_features, episode_count=20_000
    ),
    **_make_case_factories(
        "one feature per state",
        256,
        1024,
        make_features=make_one_hot_features,
        episode_count=20_000,
    ),
    **_make_case_factories("horizon 2,000", 256, 2048, step_count=2000, episode_count=100),
    **_make_case_factories("dense transitions", 256, 1024, make_transitions=make_dense_transitions),
    **_make_case_factories(
        "time-varying transitions", 256, 4096, make_transitions=make_time_varying_transitions
    ),
    **_make_case_factories(
        "one episode of 100,000 steps",
        256,
        4096,
        episode_count=1,
        step_count=10**5,
        discount=0.9999,
    ),
    **_make_case_factories(
        "a million episodes of 3 steps", 256, 16_384, episode_count=10**6, step_count=3
    ),
    **_make_case_factories(
        "discount 0.9999 on a grid",
        256,
        4096,
        make_transitions=make_grid_shape_transitions,
        discount=0.9999,
    ),
    **_make_case_factories("temperature 0.05", 256, 4096, temperature=0.05),
}
