"""`fixed` and `bounds`, against SciPy and against models with the coefficient in the offset."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from quadratic_models import make_point_mass_model
from scipy.optimize import minimize
from small_models import (
    assert_input_error,
    make_one_step_episodes,
    make_one_step_model,
)

import fastirl
from fastirl import Tabular

RNG = np.random.default_rng(0)
TRANSITIONS, FEATURES = RNG.dirichlet(np.full(6, 0.3), (6, 2)), RNG.normal(size=(6, 2, 3))
FEATURES[..., 1] += FEATURES[..., 0]


def make_model(features=FEATURES, **options):
    return Tabular(TRANSITIONS, features, horizon=4, start=np.full(6, 1 / 6), **options)


@pytest.fixture(scope="module")
def data():
    return make_model().solve([1, -1, 0.5]).simulate(300, seed=0)


def minimize_with_scipy(data, bounds, method="mle"):
    loss = make_model().build_loss(data, method)
    return minimize(
        lambda theta: (loss.evaluate(theta).value, loss.evaluate(theta).gradient),
        np.zeros(3),
        jac=True,
        bounds=bounds,
        options={"ftol": 1e-15, "gtol": 1e-9},
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "minmax"},
        {"errors": "bhhh"},
        {"penalty": 0.1},
        {"errors": "bootstrap", "draws": 10},
    ],
)
def test_fixed_coefficient_equals_offset(data, options):
    fit = fastirl.fit(make_model(), data, fixed={"x2": 0.7}, **options)
    offset_model = make_model(FEATURES[..., :2], offset=0.7 * FEATURES[..., 2])
    expected = fastirl.fit(offset_model, data, **options)
    assert (fit.status, fit.parameter_count) == ("converged", 2)
    assert_allclose(fit.theta, [*expected.theta, 0.7], atol=1e-6)
    assert_allclose(fit.se, [*expected.se, 0], rtol=1e-4)
    assert_allclose(fit.predict()["se"], expected.predict()["se"], rtol=1e-4)
    assert_allclose(fit.cross_validate(2).score, expected.cross_validate(2).score)
    assert "fixed" in fit.summary()


def test_fixed_coefficient_normalizes_collinear_features(data):
    features = np.dstack([FEATURES, FEATURES[..., 0] - FEATURES[..., 1]])
    fit, expected = (
        fastirl.fit(make_model(features), data, fixed={"x3": 2}),
        fastirl.fit(make_model(), data),
    )
    assert_allclose(fit.theta, [*expected.theta - [2, -2, 0], 2], atol=1e-6)
    assert_allclose(fit.se, [*expected.se, 0], rtol=1e-4)
    assert not fastirl.fit(make_model(features), data, fixed={"x2": 2}).identification.determined[0]
    with assert_input_error("'x0', which the data do not identify"):
        fastirl.fit(make_model(features), data, bounds={"x0": (0, None)})


def test_all_coefficients_can_be_fixed(data):
    fit = fastirl.fit(make_model(), data, fixed={"x0": 1, "x1": -1, "x2": 0.5})
    expected = make_model().build_loss(data, "mle").evaluate(np.array([1, -1, 0.5])).value
    assert_allclose([fit.log_likelihood, fit.aic], [-expected, 2 * expected])
    assert fit.summary().count("fixed") == 3


def test_matrix_free_fit_holds_fixed_coefficients():
    features = RNG.normal(size=(200, 2, 110))
    data = make_one_step_episodes(np.arange(4000) % 200, RNG.integers(2, size=4000))
    fit = fastirl.fit(make_one_step_model(features), data, fixed={"x109": 0.1})
    offset_model = make_one_step_model(features[..., :-1], offset=0.1 * features[..., -1])
    assert fit.estimate.solver_result.is_matrix_free
    assert_allclose(fit.theta, [*fastirl.fit(offset_model, data).theta, 0.1], atol=1e-4)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("seed", range(12))
def test_bounded_optimum_matches_scipy(data, method, seed):
    rng = np.random.default_rng(seed)
    lower = rng.normal(size=3) - 0.5
    bounds = list(zip(lower, lower + rng.exponential(size=3), strict=True))
    named_bounds = dict(zip(("x0", "x1", "x2"), bounds, strict=True))
    fit = fastirl.fit(make_model(), data, method=method, bounds=named_bounds)
    assert_allclose(fit.theta, minimize_with_scipy(data, bounds, method).x, atol=1e-5)
    assert fit.status == "boundary"
    assert np.isin(fit.theta, bounds).any()


def test_inactive_bounds_change_nothing(data):
    fit, expected = (
        fastirl.fit(make_model(), data, bounds={"x0": (0, None)}),
        fastirl.fit(make_model(), data),
    )
    assert fit.status == "converged"
    assert_allclose(fit.conf_int(), expected.conf_int(), atol=1e-4)


def test_profile_limits_respect_bounds(data):
    bound = fastirl.fit(make_model(), data).theta["x0"] + 0.02
    fit = fastirl.fit(make_model(), data, bounds={"x0": (bound, None)}, errors="hessian")
    limits = fit.conf_int(method="profile")
    assert limits.loc["x0", "lower"] == bound
    for limit in limits.loc["x1"]:
        value = minimize_with_scipy(data, [(bound, None), (limit, limit), (None, None)]).fun
        assert_allclose(2 * (value + fit.log_likelihood), 3.8415, atol=0.01)


def test_bootstrap_errors_are_not_truncated_by_bound(data):
    options = {"errors": "bootstrap", "draws": 30}
    expected = fastirl.fit(make_model(), data, **options)
    fit = fastirl.fit(make_model(), data, bounds={"x0": (expected.theta["x0"], None)}, **options)
    assert_allclose(fit.se, expected.se, rtol=0.05)


@pytest.mark.parametrize("bound", [5, 100])
@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_bound_stops_diverging_coefficient(bound, method):
    model, data = make_one_step_model([[[1], [0]]]), make_one_step_episodes([0] * 20, [0] * 20)
    fit = fastirl.fit(model, data, method=method, bounds={"x0": (None, bound)})
    assert (fit.status, fit.theta["x0"]) == ("boundary", bound)
    assert fit.conf_int().loc["x0", "lower"] < 4
    with pytest.warns(fastirl.FitWarning, match="No finite estimate"):
        assert fastirl.fit(model, data, bounds={"x0": (-bound, None)}).status == "unbounded"


def test_linear_quadratic_model_takes_constraints():
    model = make_point_mass_model()
    data, (first, _, last) = model.solve([20, 2, 1]).simulate(100, seed=0), model.names
    fit = fastirl.fit(model, data, fixed={last: 1}, bounds={first: (25, None)})
    expected = fastirl.fit(model, data, fixed={last: 1, first: 25})
    assert_allclose(fit.theta, expected.theta, rtol=1e-5)


def test_saved_fit_keeps_constraints(data, tmp_path):
    fit = fastirl.fit(make_model(), data, fixed={"x2": 0.7}, bounds={"x0": (None, 0.5)})
    fit.save(tmp_path / "a.fit")
    loaded = fastirl.load(tmp_path / "a.fit")
    assert (loaded.status, loaded.summary()) == ("boundary", fit.summary())
    pd.testing.assert_frame_equal(loaded.conf_int(0.9), fit.conf_int(0.9))
    assert (loaded.cross_validate(2).theta["x0"] == 0.5).all()
    table = str(fastirl.side_by_side([loaded]))
    assert "(fixed)" in table
    assert "(at a bound)" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"x0": (2, 1)}}, "'x0', 2, is not below its upper bound, 1. Swap"),
        ({"bounds": {"x0": (1, 1)}}, "use `fixed`"),
        ({"bounds": {"x0": 1}}, r"Give \(lower, upper\)"),
        ({"bounds": {"x0": (np.nan, 1)}}, r"Give \(lower, upper\)"),
        ({"bounds": [(0, 1)] * 3}, "Give a dict"),
        ({"fixed": {"x00": 1}}, "'x00', which is not a coefficient"),
        ({"fixed": {"x0": "1"}}, "finite number"),
        ({"fixed": {"x0": 1}, "bounds": {"x0": (0, 2)}}, "in both"),
    ],
)
def test_invalid_constraints_are_rejected(data, options, message):
    with assert_input_error(message):
        fastirl.fit(make_model(), data, **options)
