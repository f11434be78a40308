"""Linear-quadratic fits and the analyses derived from them."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quadratic_models import (
    INFINITE_HORIZON,
    THETA,
    A,
    B,
    make_dense_model,
    make_point_mass_model,
    parametrize_horizon,
    parametrize_method,
    simulate_ragged_episodes,
)
from round_trip import assert_round_trip
from scipy.optimize import minimize

import fastirl
from fastirl import Demonstrations, FitWarning, InputError, LinearQuadratic

COSTS = LinearQuadratic.costs(2, 1)


@pytest.fixture(scope="module")
def data():
    return make_point_mass_model().solve(THETA).simulate(300, seed=0)


@pytest.fixture(scope="module")
def fit(data):
    return fastirl.fit(make_point_mass_model(), data)


@parametrize_horizon
@parametrize_method
def test_fit_matches_nelder_mead_and_round_trips(horizon, method, tmp_path):
    model, theta = make_dense_model(7, horizon)
    data = simulate_ragged_episodes(model, theta, 150)
    fit, loss = fastirl.fit(model, data, method=method), model.build_loss(data, method)
    options = {"xatol": 1e-7, "fatol": 1e-10}
    optimum = minimize(
        lambda t: loss.evaluate(t).value, theta, method="Nelder-Mead", options=options
    )
    assert fit.status == "converged"
    assert_allclose(fit.theta, optimum.x, atol=1e-5)
    assert (np.abs(fit.theta - theta) < 4 * fit.se).all()
    assert_round_trip(fit, tmp_path)


def test_mle_equals_minmax_without_noise_or_start_distribution():
    data = make_point_mass_model(noise=None).solve(THETA).simulate(50, seed=0)
    fits = [
        fastirl.fit(make_point_mass_model(noise=None, start=None), data, method=method)
        for method in ("mle", "minmax")
    ]
    assert_allclose(fits[0].theta, fits[1].theta, rtol=1e-7)
    assert_allclose(fits[0].se, fits[1].se, rtol=1e-6)


@parametrize_method
def test_confidence_intervals_have_nominal_coverage(method):
    model = make_point_mass_model(noise=1e-4, start=None)
    expert, covered_counts = model.changed(start=([0, 0], 0.5)).solve(THETA), 0
    for seed in range(200):
        intervals = fastirl.fit(model, expert.simulate(100, seed=seed), method=method).conf_int()
        covered_counts += ((intervals["lower"] < THETA) & (intervals["upper"] > THETA)).to_numpy()
    assert ((covered_counts >= 180) & (covered_counts <= 198)).all()


@pytest.mark.parametrize("errors", ["sandwich", "hessian", "bhhh", "bootstrap"])
def test_covariance_estimators_agree_under_correct_specification(errors, data, fit):
    assert_allclose(
        fastirl.fit(make_point_mass_model(), data, errors=errors, draws=150).se, fit.se, rtol=0.17
    )


@pytest.mark.parametrize("options", [{}, INFINITE_HORIZON])
@pytest.mark.parametrize("precision", [1e-3, 1e4, 1e9])
def test_fit_recovers_theta_at_any_expert_precision(options, precision):
    model = make_point_mass_model(**options)
    fit = fastirl.fit(model, model.solve(precision * THETA).simulate(100, seed=0, steps=12))
    assert fit.status == "converged"
    assert (np.abs(fit.theta - precision * THETA) < 4 * fit.se).all()
    assert fit.se["u0"] < 0.06 * fit.theta["u0"]


@pytest.mark.parametrize("options", [{}, INFINITE_HORIZON])
def test_deterministic_expert_warns_and_recovers_coefficient_ratios(options):
    model = make_point_mass_model(**options)
    data = model.solve(1e40 * THETA).simulate(50, seed=0, steps=12)
    with pytest.warns(FitWarning, match="No finite estimate"):
        fit = fastirl.fit(model, data)
    assert_allclose(fit.theta / fit.theta["u0"], THETA / THETA[2], rtol=1e-5)


def test_fit_is_invariant_to_units_and_origin(data, fit):
    scale, origin = np.array([1e3, 1e-4]), np.array([1e9, 0])
    costs = LinearQuadratic.costs(2, 1, target=origin + np.array([1e3, 0]))
    model = LinearQuadratic(scale[:, None] * A / scale, scale[:, None] * B / 50, costs, horizon=12)
    transformed = fastirl.fit(
        model, Demonstrations(data.states * scale + origin, data.actions * 50)
    )
    units = np.array([*scale, 50]) ** 2
    assert_allclose(transformed.theta * units, fit.theta, rtol=1e-6)
    assert_allclose(transformed.se * units, fit.se, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, INFINITE_HORIZON])
def test_fit_recovers_from_infeasible_initial_theta(options, monkeypatch):
    model = make_point_mass_model(**options)
    data = model.solve(THETA).simulate(100, seed=0, steps=12)
    expected = fastirl.fit(model, data).theta
    for initial_theta in ([0, 0, 0], [-50, 1, 1], [1, -9, -1]):
        loss_class = type(model.build_loss(data, "mle"))
        monkeypatch.setattr(
            loss_class,
            "compute_initial_theta",
            lambda _, initial_theta=initial_theta: np.array(initial_theta, float),
        )
        assert_allclose(fastirl.fit(model, data).theta, expected, rtol=1e-6)


def test_destabilizing_expert_has_no_finite_stationary_estimate(tmp_path):
    model = make_point_mass_model(**INFINITE_HORIZON)
    data = model.solve(THETA).simulate(100, seed=0, steps=12)
    with pytest.warns(FitWarning, match="does not stabilize the state"):
        fit = fastirl.fit(model, Demonstrations(data.states, -data.actions))
    assert np.isinf(fit.se).all()
    assert np.isfinite(fit.solution.objective)
    fit.save(tmp_path / "boundary.fit")
    assert fastirl.load(tmp_path / "boundary.fit").status == "unbounded"


def test_censored_fit_does_not_stall_at_domain_boundary():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        a, b = 0.9 * np.eye(4) + 0.2 * rng.normal(size=(4, 4)), rng.normal(size=(4, 1))
        costs = LinearQuadratic.costs(4, 1, target=3 * rng.normal(size=4))
        model = LinearQuadratic(a, b, costs, horizon=20, start=(rng.normal(size=4), 0))
        theta = 10 ** rng.uniform(0, 3, 5)
        data = model.solve(theta).simulate(200, seed=0, steps=3)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            fit = fastirl.fit(model, data)
        assert fit.log_likelihood >= -model.build_loss(data, "mle").evaluate(theta).value


@pytest.mark.parametrize("weight", [1e-3, 1])
@pytest.mark.parametrize(
    ("seed", "state_dimension"),
    [(188, 3), (268, 2), (536, 3), (584, 3), (1112, 2), (1201, 3), (1224, 2)],
)
def test_censored_fit_escapes_local_maximum(seed, state_dimension, weight):
    rng = np.random.default_rng(seed)
    a = 0.9 * np.eye(state_dimension) + 0.2 * rng.normal(size=(state_dimension, state_dimension))
    b = rng.normal(size=(state_dimension, 1))
    costs = LinearQuadratic.costs(state_dimension, 1, target=3 * rng.normal(size=state_dimension))
    model = LinearQuadratic(a, b, costs, horizon=20, start=(rng.normal(size=state_dimension), 0))
    theta = 10 ** rng.uniform(0, 3, state_dimension + 1)
    data = model.solve(theta).simulate(200, seed=0, steps=3).with_weights(np.full(200, weight))
    assert (
        fastirl.fit(model, data).log_likelihood
        >= -model.build_loss(data, "mle").evaluate(theta).value
    )


def test_radius_and_penalty_satisfy_optimality_conditions(data, fit):
    constrained = fastirl.fit(make_point_mass_model(), data, radius=1)
    penalized = fastirl.fit(make_point_mass_model(), data, penalty=0.5)
    assert constrained.status == "boundary"
    assert np.linalg.norm(constrained.theta) == pytest.approx(1)
    gradient = (
        make_point_mass_model()
        .build_loss(data, "mle")
        .evaluate(penalized.theta.to_numpy())
        .gradient
    )
    assert_allclose(gradient / 300, -0.5 * penalized.theta, atol=1e-7)


def test_feature_of_censored_steps_is_unidentified():
    first_step_feature = np.zeros((12, 4, 4))
    first_step_feature[-1, 3, 3], first_step_feature[0, 2, 2] = 1.0, -1.0
    model = make_point_mass_model(COSTS | {"first effort": first_step_feature})
    complete = model.solve([*THETA, 0.5]).simulate(100, seed=0)
    fit = fastirl.fit(
        model, Demonstrations(complete.states[:, 1:], complete.actions[:, 1:], first_step=1)
    )
    assert np.isinf(fit.se).tolist() == [False, False, False, True]
    assert (np.abs(fit.theta - [*THETA, 0]) < 4 * fit.se).all()


def test_plan_certificate_and_score_match_expected_values(data, fit):
    assert fastirl.plan(fit, se={"x0": fit.se["x0"] / 2}).episodes == 1200
    # The efficient limit of n times the excess KL is d / 2.
    assert fastirl.plan(fit, excess_kl=1e-3).episodes == pytest.approx(1500, rel=0.15)
    assert fit.certificate().excess_kl == np.inf
    assert "features are unbounded" in str(fit.certificate()).replace("\n", " ")
    assert fit.score(data) == pytest.approx(fit.log_likelihood / 3600)


def test_predict_and_counterfactual_match_solution(fit):
    table = fit.predict().set_index(["step", "control", "term"])
    assert table.loc[(3, "u0", "x1"), "coefficient"] == fit.solution.policy.gain[3, 0, 1]
    assert table.loc[(3, "u0", "x1"), "se"] > 0
    heavier = fit.counterfactual(B=B / 2)
    expected = LinearQuadratic(
        A,
        B / 2,
        **{
            key: value
            for key, value in make_point_mass_model().definition().items()
            if key not in "AB"
        },
    )
    assert heavier.welfare.loc["after", "estimate"] == expected.solve(fit.theta).objective
    assert heavier.welfare.loc["change", "upper"] < 0


def test_profile_discount_interval_covers_true_discount():
    model = make_point_mass_model(discount=0.8)
    fit = fastirl.fit(make_point_mass_model(), model.solve(10 * THETA).simulate(500, seed=0))
    lower, upper = fit.profile_discount([0.6, 0.7, 0.8, 0.9, 1.0]).interval
    assert 0.6 < lower < 0.8 < upper < 1


@pytest.mark.parametrize("options", [{}, INFINITE_HORIZON])
def test_fit_renders_plots_and_report(options, data, tmp_path):
    pytest.importorskip("matplotlib")
    fit = fastirl.fit(make_point_mass_model(**options), data)
    assert len(fit.plot("trajectories").axes) >= 2
    fit.report(tmp_path / "fit.html")
    assert "Feedback gains" in (tmp_path / "fit.html").read_text()


def test_summary_reports_misspecified_dynamics(data, fit):
    assert "do not match" not in fit.summary()
    assert "do not match" in fastirl.fit(make_point_mass_model().changed(A=A.T), data).summary()


def test_fit_simulate_and_compare_reject_invalid_input(data):
    with pytest.raises(InputError, match=r"Each state has shape \(1,\)"):
        fastirl.fit(make_point_mass_model(), Demonstrations(data.states[..., :1], data.actions))
    with pytest.raises(InputError, match="longer than the horizon"):
        fastirl.fit(make_point_mass_model(horizon=5), data)
    with pytest.raises(InputError, match="Give every control a cost"):
        fastirl.fit(make_point_mass_model({"x0": COSTS["x0"]}), data)
    with pytest.raises(
        InputError, match=r"episode 0, step 1.*after state \[.*and action \[.*`noise`"
    ):
        fastirl.fit(make_point_mass_model(noise=None), data, method="minmax")
    with pytest.raises(InputError, match=r"episode 0, step 0.*`start`"):
        fastirl.fit(make_point_mass_model(start=([0, 0], 0)), data, method="minmax")
    with pytest.raises(InputError, match="Pass `steps`"):
        make_point_mass_model(**INFINITE_HORIZON).solve(THETA).simulate(1, seed=0)
    with pytest.raises(InputError, match="where episodes begin"):
        fastirl.compare(make_point_mass_model(start=None), THETA, THETA)
