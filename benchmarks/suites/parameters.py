"""Estimated discounts, bounds, model comparison and elasticities

Coverage of the default 95% intervals, and rejection rates of true hypotheses at the 5% level. The
dynamic model has 6 states, 2 actions, random transitions and 5 steps; its fits start from a
discount of 0.8. The static model has 3 actions, and 600 choices by 150 people whose tastes differ,
except in the rows on bounds and elasticities. Intervals and tests at a bound are conservative by
construction, as is Vuong's test where the models coincide. A failed fit counts as not covering.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

import fastirl
from benchmarks.harness import TARGET_COLUMNS, MarkdownTable, Target, format_percent
from benchmarks.problem import Floats

DYNAMIC_SAMPLE_COUNT, STATIC_SAMPLE_COUNT = 400, 1000
COVERAGE = Target(format_percent, minimum=0.93, maximum=0.97)
CONSERVATIVE_COVERAGE = Target(format_percent, minimum=0.93)
SIZE = Target(format_percent, minimum=0.035, maximum=0.065)
CONSERVATIVE_SIZE = Target(format_percent, maximum=0.065)

_RNG = np.random.default_rng(0)
TRANSITIONS, DYNAMIC_FEATURES = _RNG.dirichlet(np.full(6, 0.2), (6, 2)), _RNG.normal(size=(6, 2, 2))
# The first acts through its product with the discount.
STATE_FEATURES = np.dstack([DYNAMIC_FEATURES[:, [0, 0], 0], DYNAMIC_FEATURES[..., 1]])
CASE_COUNT, CASES_PER_PERSON = 600, 4

type Trial = Callable[[int], Sequence[bool]]


def list_studies() -> list[tuple[str, Trial, int, Target]]:
    """Return each row's title, its outcomes for one seed, its sample count and its target."""
    discount_studies = [
        (
            f"discount {discount}, {episode_count:,} episodes: x0, x1, discount",
            partial(_check_discount_coverage, discount, episode_count),
            DYNAMIC_SAMPLE_COUNT,
            target,
        )
        for discount, episode_count, target in (
            (0.6, 3000, COVERAGE),
            (0.6, 300, CONSERVATIVE_COVERAGE),
            (0.0, 1000, CONSERVATIVE_COVERAGE),
            (1.0, 1000, CONSERVATIVE_COVERAGE),
        )
    ]
    title = "discount 0.3, x0 depends on the state alone, 300 episodes"
    trial = partial(_check_discount_coverage, 0.3, 300, features=STATE_FEATURES)
    discount_studies.append((title, trial, DYNAMIC_SAMPLE_COUNT, CONSERVATIVE_COVERAGE))
    static_studies = [
        ("x0 at its bound: x0, x1", partial(_check_bound_coverage, 0.0), CONSERVATIVE_COVERAGE),
        ("x0 1 error from its bound", partial(_check_bound_coverage, 0.1), CONSERVATIVE_COVERAGE),
        ("elasticities: own, cross", _check_elasticity_coverage, COVERAGE),
        ("score test: 1 restriction, 2, at a bound", _run_score_tests, SIZE),
        ("Vuong: equally wrong, nested", _run_vuong_tests, SIZE),
        ("Vuong: the models coincide", _run_degenerate_vuong_test, CONSERVATIVE_SIZE),
    ]
    return discount_studies + [
        (title, trial, STATIC_SAMPLE_COUNT, target) for title, trial, target in static_studies
    ]


def run_suite() -> Iterator[MarkdownTable]:
    rows = [
        (title, f"{count:,}", *target.format_result(*measure_rates(trial, count)))
        for title, trial, count, target in list_studies()
    ]
    yield MarkdownTable(("Design", "Samples", *TARGET_COLUMNS), rows)


def measure_rates(trial: Trial, sample_count: int) -> Floats:
    """Return how often each outcome of `trial` is true."""
    total = np.zeros(1)
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        for seed in range(sample_count):
            try:
                total = total + trial(seed)
            except fastirl.FitError:
                continue
    return total / sample_count


def _check_coverage(limits: pd.DataFrame, truth: Sequence[float] | Floats) -> list[bool]:
    return ((limits["lower"] <= truth) & (limits["upper"] >= truth)).tolist()


def _check_discount_coverage(
    discount: float, episode_count: int, seed: int, features: Floats = DYNAMIC_FEATURES
) -> list[bool]:
    start = np.full(6, 1 / 6)
    model = fastirl.Tabular(TRANSITIONS, features, horizon=5, discount=0.8, start=start)
    data = model.with_discount(discount).solve([1.5, -1]).simulate(episode_count, seed=seed)
    fit = fastirl.fit(model, data, estimate_discount=True)
    return _check_coverage(fit.conf_int(), [1.5, -1, discount])


def _simulate_choices(
    seed: int, theta: Sequence[float], taste_spread: float = 0.0, correlation: float = 0.0
) -> tuple[Floats, fastirl.Demonstrations]:
    """Return the features, (cases, 3, d), and the choices. Only x0 and x1 are correlated."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(CASE_COUNT, 3, len(theta)))
    features[..., 1] = (
        correlation * features[..., 0] + (1 - correlation**2) ** 0.5 * features[..., 1]
    )
    people = np.arange(CASE_COUNT) // CASES_PER_PERSON
    tastes = theta + taste_spread * rng.normal(size=(CASE_COUNT, len(theta)))[people]
    utilities = np.einsum("nad,nd->na", features, tastes) + rng.gumbel(size=(CASE_COUNT, 3))
    cases, choices = np.arange(CASE_COUNT), utilities.argmax(axis=1)
    return features, fastirl.Demonstrations(cases[:, None], choices[:, None], clusters=people)


def _build_static_model(features: Floats, columns: Sequence[int]) -> fastirl.Tabular:
    named = {f"x{j}": features[..., j] for j in columns}
    return fastirl.Tabular(np.zeros((CASE_COUNT, 3), int), named, horizon=1)


def _check_bound_coverage(coefficient: float, seed: int) -> list[bool]:
    features, data = _simulate_choices(seed, [coefficient, 1], correlation=0.8)
    fit = fastirl.fit(_build_static_model(features, [0, 1]), data, bounds={"x0": (0, None)})
    return _check_coverage(fit.conf_int(), [coefficient, 1])


def _check_elasticity_coverage(seed: int) -> list[bool]:
    features, data = _simulate_choices(seed, [-1, 0.5])
    costs = features[..., 0] + 3
    table = _build_static_model(np.dstack([costs, features[..., 1]]), [0, 1])
    odds = np.exp(features @ [-1, 0.5])
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    by_case = -costs[:, :1] * ([1, 0, 0] - probabilities[:, :1])
    truth = (by_case * probabilities).sum(axis=0) / probabilities.sum(axis=0)
    elasticities = fastirl.fit(table, data).compute_elasticities("x0", changed=0)
    return _check_coverage(elasticities, truth)[:2]


def _run_score_tests(seed: int) -> list[bool]:
    features, data = _simulate_choices(seed, [1, 0, 0], taste_spread=1.0)
    model = _build_static_model(features, [0, 1, 2])
    tests = (
        fastirl.fit(model, data, fixed={"x1": 0}).score_test(),
        fastirl.fit(model, data, fixed={"x1": 0, "x2": 0}).score_test(),
        fastirl.fit(model, data, bounds={"x2": (0, None)}).score_test("x2 = 0"),
    )
    return [test.p_value < 0.05 for test in tests]


def _compare_models(
    seed: int, theta: Sequence[float], *pairs: tuple[list[int], list[int]]
) -> list[bool]:
    features, data = _simulate_choices(seed, theta, taste_spread=1.0)
    return [
        fastirl.vuong_test(
            *(fastirl.fit(_build_static_model(features, columns), data) for columns in pair)
        ).p_value
        < 0.05
        for pair in pairs
    ]


def _run_vuong_tests(seed: int) -> list[bool]:
    return _compare_models(seed, [1, 1, 0], ([0], [1]), ([0], [0, 2]))


def _run_degenerate_vuong_test(seed: int) -> list[bool]:
    return _compare_models(seed, [1, 0, 0, 0, 0], ([0, 1], [0, 2, 3, 4]))
