"""Input validation of continuous models."""

import numpy as np
import pytest
from continuous_models import LINEAR_THETA, NONLINEAR_THETA, make_linear_model, make_nonlinear_model

import fastirl

EXTERNAL_RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": np.eye(2)}, r"step is a ndarray. Give a function step\(states, actions, rng\)"),
        ({"step": lambda x, u, rng: x[:, 0]}, r"step returned shape \(101,\).*state \[.*action \["),
        ({"step": lambda x, u: x}, r"step takes \(x, u\). Give a function step\(states"),
        ({"features": lambda x: x}, r"features takes \(x\)"),
        ({"step": lambda x, u, rng: x + rng.normal()}, r"action \[.*the same noise as every other"),
        ({"step": lambda x, u, rng: x + rng.uniform(0, [1, 2])}, "the same noise"),
        ({"step": lambda x, u, rng: None}, "step returned"),
        ({"step": lambda x, u, rng: np.where(u > 0, np.nan, x)}, r"\[nan, nan\] for state \["),
        ({"step": lambda x, u, rng: x + EXTERNAL_RNG.random(x.shape)}, "from its `rng` argument"),
        ({"features": lambda x, u: x.T}, r"features returned shape \(2, 101\)"),
        ({"features": lambda x, u: {"far": x}}, r"'far' has shape \(101, 2\)"),
        ({"features": lambda x, u: {}}, "at least one"),
        ({"names": ["a", "a", "b"]}, "its own name"),
        ({"names": ["a", "b"]}, "returned 3 columns, but the features are a, b"),
        ({"state_bounds": ([0, 1], [1, 1])}, "coordinate 1 runs from 1 to 1"),
        ({"state_bounds": ([], [])}, r"Give a pair \(low, high\)"),
        ({"state_bounds": ([0, 0], [1, 1, 1])}, r"Give a pair \(low, high\)"),
        ({"action_bounds": (0, np.inf)}, "action_bounds.*both finite"),
        ({"actions": [0, 1]}, "either"),
        ({"action_bounds": None, "actions": [0, 1, 0]}, r"lists \[0\] twice"),
        ({"start": [0, 0, 0]}, r"start has shape \(3,\)"),
        ({"start": [0, np.nan]}, r"start has \[0, nan\]"),
        ({"start": lambda count, rng: np.zeros(2)}, "returned 1 states"),
        ({"horizon": None}, "Give a `horizon`, or a `discount` below 1"),
        ({"horizon": 2.5}, "horizon must be an integer"),
        ({"discount": 1.5}, "discount must be"),
        ({"terminal": lambda x: x > 0}, r"terminal returned bool values of shape \(101, 2\)"),
        ({"terminal": lambda x: x[:, 0]}, "one boolean per row"),
        ({"terminal": [1, 2]}, r"Give a function terminal\(states\)"),
        ({"resolution": 2}, "resolution must be an integer, at least 5"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, message):
    with pytest.raises(fastirl.InputError, match=message):
        make_linear_model(**options)


def test_non_finite_step_at_boundary_reports_state_and_action():
    model = make_nonlinear_model(step=lambda x, u, rng: np.where(x == 1, np.inf, x))
    with pytest.raises(fastirl.InputError, match=r"\[inf\] for state \[1\] and action \[-0\.\d+\]"):
        model.solve(NONLINEAR_THETA)


@pytest.mark.parametrize(
    ("model", "states", "actions", "message"),
    [
        (
            make_nonlinear_model(),
            [[0, 0]],
            [[0.5, 1.5]],
            r"episode 0, step 1.*\[1.5\].*outside action_bounds",
        ),
        (
            make_nonlinear_model(action_bounds=None, actions=[-1, 1]),
            [[0]],
            [[0]],
            "is not in `actions`",
        ),
        (make_linear_model(), [[0, 0]], [[0, 0]], r"Each state has shape \(\).*2 entries"),
        (make_nonlinear_model(), [["left"]], [[0]], "needs numbers"),
        (make_nonlinear_model(), [[0] * 5], [[0] * 5], "longer than the horizon"),
    ],
)
def test_fit_rejects_invalid_demonstrations(model, states, actions, message):
    with pytest.raises(fastirl.InputError, match=message):
        fastirl.fit(model, fastirl.Demonstrations(states, actions))


@pytest.mark.parametrize(
    "options", [{"resolution": 10**6}, {"horizon": 10**9}, {"action_bounds": ([-1] * 30, [1] * 30)}]
)
def test_solve_rejects_mesh_over_budget_before_allocation(options):
    model = make_linear_model(step=lambda x, u, rng: x, features=lambda x, u: x, **options)
    with pytest.raises(fastirl.InputError, match="Raise `budget`"):
        model.solve([1, 1])


def test_solution_rejects_invalid_queries():
    solution = make_nonlinear_model(start=None).solve(NONLINEAR_THETA)
    for query, message in (
        (lambda: solution.simulate(3, seed=0), "where episodes begin"),
        (lambda: make_nonlinear_model().solve(1e9 * NONLINEAR_THETA), "too sharp"),
        (lambda: solution.value(0.0, step=4), "the last one is 3"),
        (lambda: solution.density([0, 0], [0, 0, 0]), "2 states and 3 actions"),
        (
            lambda: fastirl.compare(
                make_nonlinear_model(), NONLINEAR_THETA, make_linear_model().solve(LINEAR_THETA)
            ),
            "b must be a theta",
        ),
    ):
        with pytest.raises(fastirl.InputError, match=message):
            query()


def test_step_function_may_mutate_its_arguments():
    def step(states, actions, rng):
        states += actions
        actions *= 0
        return np.clip(states, -1, 1, out=states)

    pure_model = make_nonlinear_model(step=lambda x, u, rng: np.clip(x + u, -1, 1))
    assert (
        make_nonlinear_model(step=step).solve(NONLINEAR_THETA).objective
        == pure_model.solve(NONLINEAR_THETA).objective
    )
