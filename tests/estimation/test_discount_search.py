"""`estimate_discount=True`: derivatives, reference fits, the ends of the range, and the results."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from quadratic_models import compute_finite_differences, make_point_mass_model
from small_models import assert_input_error

import fastirl
from fastirl import Tabular
from fastirl.data.grouping import group_by_cluster
from fastirl.estimation.problem import Problem

THETA = [1.5, -1.0]


def make_model(discount=0.6, seed=0, *, is_time_varying=False, **options):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.full(6, 0.2), (4, 6, 2) if is_time_varying else (6, 2))
    options = {"horizon": 5, "start": np.append(np.full(5, 0.2), 0)} | options
    return Tabular(transitions, rng.normal(size=(6, 2, 2)), discount=discount, **options)


def simulate_episodes(model, episode_count=500, seed=0):
    return model.solve(THETA).simulate(episode_count, seed=seed, steps=5)


@pytest.fixture(scope="module")
def joint_fit():
    return fastirl.fit(make_model(0.9), simulate_episodes(make_model()), estimate_discount=True)


def test_careers_match_reference_fit():
    fit = fastirl.fit(*fastirl.datasets.careers(), estimate_discount=True, errors="sandwich")
    names = ["discount", "school", "college"]
    assert fit.status == "converged"
    assert_allclose(fit.log_likelihood, -12267.9894, atol=1e-4)
    assert_allclose(fit.theta[names], [0.96294, 1.26106, -3.63372], atol=2e-5)
    assert_allclose(fit.se[names], [0.00558, 0.19362, 0.28410], rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.0, "is_time_varying": True},
        {"horizon": None},
        {"horizon": None, "terminal": [5]},
        {"terminal": [5]},
    ],
)
@pytest.mark.parametrize("has_feature", [True, False])
def test_derivatives_match_finite_differences(options, has_feature, monkeypatch):
    if not has_feature:
        monkeypatch.setattr(Tabular, "with_discount_feature", lambda self, theta: None)
    model = make_model(**options)
    data, point = simulate_episodes(model, 30), np.array([1.0, -0.5, 0.7])
    groups = group_by_cluster(data).groups

    def compute_log_likelihoods(theta):
        loss = make_model(theta[2], **options).build_loss(data, "mle")
        return loss.evaluate(theta[:2]).compute_log_likelihoods(groups)

    def compute_scores(theta):
        return compute_finite_differences(compute_log_likelihoods, theta, 1e-3).T

    evaluation = Problem(model, data, "mle", estimates_discount=True).build_loss().evaluate(point)
    scores, information = evaluation.compute_scores(groups, with_information=True)
    hessian = compute_finite_differences(lambda x: -compute_scores(x).sum(axis=0), point, 1e-3)
    assert_allclose(scores, compute_scores(point), atol=1e-6)
    assert_allclose(evaluation.gradient, -scores.sum(axis=0), atol=1e-6)
    assert_allclose(evaluation.hessian, hessian, rtol=1e-4, atol=1e-3)
    assert_allclose(information.sum(axis=0), evaluation.information, rtol=1e-8)


@pytest.mark.parametrize(("end", "inner"), [(0.0, 1e-3), (1.0, 1 - 1e-3)])
@pytest.mark.parametrize("has_feature", [True, False])
def test_hessian_is_continuous_at_end_of_range(end, inner, has_feature, monkeypatch):
    if not has_feature:
        monkeypatch.setattr(Tabular, "with_discount_feature", lambda self, theta: None)
    model = make_model()
    loss = Problem(model, simulate_episodes(model), "mle", estimates_discount=True).build_loss()
    at_end, inside = (loss.evaluate(np.array([*THETA, x])).hessian for x in (end, inner))
    assert_allclose(at_end, inside, rtol=0.01, atol=0.5)


@pytest.mark.parametrize("start", [0.0, 0.3, 1.0])
def test_estimate_maximizes_profile_from_any_start(joint_fit, start):
    fit = fastirl.fit(make_model(start), joint_fit.demonstrations, estimate_discount=True)
    assert_allclose(fit.theta, joint_fit.theta, atol=1e-5)
    discount = fit.theta["discount"]
    for other in (discount - 0.01, discount + 0.01):
        refit = fastirl.fit(make_model(other), fit.demonstrations)
        assert refit.log_likelihood < fit.log_likelihood


def test_profile_discount_agrees_with_joint_fit(joint_fit):
    profile = joint_fit.profile_discount([0, 0.3, 0.6, 0.9, 1])
    assert_allclose(profile.estimate, joint_fit.theta["discount"], atol=1e-4)
    expected = joint_fit.conf_int(method="profile").loc["discount"]
    assert_allclose(profile.interval, expected, atol=1e-3)
    assert_allclose(profile.best.se, joint_fit.se[:-1], rtol=1e-3)


@pytest.mark.parametrize(("discount", "seed"), [(0.0, 0), (1.0, 1)])
def test_estimate_at_end_of_range(discount, seed):
    data = simulate_episodes(make_model(discount), seed=seed)
    fit = fastirl.fit(make_model(), data, estimate_discount=True)
    assert (fit.status, fit.theta["discount"]) == ("boundary", discount)
    assert_allclose(fit.theta[:-1], fastirl.fit(make_model(discount), data).theta, atol=1e-5)
    lower, upper = fit.conf_int().loc["discount"]
    assert discount in (lower, upper)
    assert_allclose([lower, upper], fit.profile_discount([0, 0.5, 1]).interval, atol=2e-3)
    assert "At a bound: discount" in fit.summary()
    assert np.isfinite(fit.predict()["se"]).all()


def test_intervals_follow_ridge_of_state_feature():
    """A state feature acts through its product with the discount, which can be 0."""
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.full(6, 0.2), (6, 2)), rng.normal(size=(2, 6))
    features = {"state": rewards[0], "action": np.outer(rewards[1], [0, 1])}
    model = Tabular(transitions, features, discount=0.3, start=np.full(6, 1 / 6))
    data = simulate_episodes(model, 300)
    fit = fastirl.fit(model, data, estimate_discount=True, errors="hessian")
    limits = fit.conf_int(method="profile")
    assert limits.loc["discount", "lower"] == 0.001
    assert limits.loc["state", "upper"] > 100
    fixed = {"state": limits.loc["state", "lower"]}
    restricted = fastirl.fit(model, data, estimate_discount=True, fixed=fixed)
    assert_allclose(2 * (fit.log_likelihood - restricted.log_likelihood), 3.84, rtol=0.1)


def test_corrected_fit_profiles_corrected_likelihood():
    rng = np.random.default_rng(0)
    transitions, features = rng.dirichlet(np.full(6, 0.5), (6, 2)), rng.normal(size=(6, 2, 2)) / 2
    truth = Tabular(transitions, features, discount=0.6, start=np.full(6, 1 / 6))
    data = simulate_episodes(truth, 50)
    model = Tabular.from_demonstrations(data, features, discount=0.9, states=6, actions=2)
    fit = fastirl.fit(model, data, estimate_discount=True)
    assert fit.estimate.correction is not None
    assert not np.isnan(fit.default_profiles).any()
    lower, upper = fit.conf_int().loc["discount"]
    assert lower <= fit.theta["discount"] <= upper
    assert fit.likelihood_ratio_test({"discount": (lower + upper) / 2}).p_value > 0.05


def test_saturated_model_does_not_identify_discount():
    rng = np.random.default_rng(0)
    features = np.eye(3)[:, None, :] * np.array([0.0, 1.0])[:, None]
    model = Tabular(rng.dirichlet(np.ones(3), (3, 2)), features, discount=0.8, start=[1, 0, 0])
    data = model.solve([1, -1, 0.5]).simulate(300, seed=0, steps=8)
    fit, known = fastirl.fit(model, data, estimate_discount=True), fastirl.fit(model, data)
    assert (fit.status, fit.se["discount"], fit.parameter_count) == ("converged", np.inf, 3)
    assert fit.conf_int().loc["discount"].tolist() == [0, 0.9999]
    assert_allclose(fit.log_likelihood, known.log_likelihood)
    assert_allclose(fit.predict()["se"], known.predict()["se"], rtol=0.02)


def test_pool_and_linear_quadratic_model_recover_discount():
    pool = fastirl.Pooled([make_model(0.9), make_model(0.9, 1, horizon=None)])
    sets = [simulate_episodes(member.with_discount(0.6)) for member in pool.models]
    quadratic = make_point_mass_model(discount=0.6)
    data = quadratic.solve([200, 20, 1]).simulate(200, seed=0)
    for model, episodes in ((pool, sets), (quadratic.with_discount(0.9), data)):
        fit = fastirl.fit(model, episodes, estimate_discount=True)
        assert abs(fit.theta["discount"] - 0.6) < 3 * fit.se["discount"] < 0.3


def test_results_use_estimated_discount(joint_fit, tmp_path):
    theta, discount = joint_fit.theta.drop("discount"), joint_fit.theta["discount"]
    joint_fit.save(tmp_path / "joint.fit")

    def compute_policy(point):
        return make_model(point[2]).solve(point[:2]).policy.ravel()

    jacobian = compute_finite_differences(compute_policy, joint_fit.theta.to_numpy()).T
    errors = np.sqrt(np.diag(jacobian @ joint_fit.cov.to_numpy() @ jacobian.T))
    for fit in (
        joint_fit,
        fastirl.load(tmp_path / "joint.fit"),
        pickle.loads(pickle.dumps(joint_fit)),
    ):
        pd.testing.assert_frame_equal(fit.conf_int(), joint_fit.conf_int())
        assert fit.model.discount == discount
        assert_allclose(fit.solution.policy, make_model(discount).solve(theta).policy)
        assert_allclose(fit.predict()["se"], errors, rtol=2e-3)
    assert_allclose(
        joint_fit.derived("1 / discount")["se"], joint_fit.se["discount"] / discount**2, 1e-5
    )
    assert joint_fit.cross_validate().theta["discount"].std() > 0


def test_fixed_and_bounded_discount(joint_fit):
    data, expected = (
        joint_fit.demonstrations,
        fastirl.fit(make_model(0.3), joint_fit.demonstrations),
    )
    fixed = fastirl.fit(make_model(), data, estimate_discount=True, fixed={"discount": 0.3})
    bounded = fastirl.fit(make_model(), data, estimate_discount=True, bounds={"discount": (0, 0.3)})
    for fit in (fixed, bounded):
        assert_allclose(fit.theta, [*expected.theta, 0.3], atol=1e-5)
    assert_allclose(fixed.se, [*expected.se, 0], rtol=1e-4)
    expected_test = joint_fit.score_test("discount = 0.3")
    assert_allclose(fixed.score_test().statistic, expected_test.statistic, rtol=1e-3)


def test_penalty_excludes_discount(joint_fit):
    data = joint_fit.demonstrations
    fit = fastirl.fit(make_model(), data, estimate_discount=True, penalty=0.2)
    profile = fastirl.fit(make_model(), data, penalty=0.2).profile_discount([0.2, 0.6, 1])
    assert_allclose(fit.theta["discount"], profile.estimate, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "minmax"}, "method='mle'"),
        ({"radius": 3}, "`radius` cannot be combined"),
        ({"bounds": {"discount": (0.5, 1.5)}}, "within 0 to 1"),
        ({"fixed": {"discount": 2}}, "at most 1"),
        ({"estimate_discount": 0.9}, "True or False"),
        ({"estimate_discount": False, "fixed": {"discount": 0.5}}, "estimate_discount=True"),
    ],
)
def test_invalid_options_are_rejected(joint_fit, options, message):
    with assert_input_error(message):
        fastirl.fit(make_model(), joint_fit.demonstrations, **{"estimate_discount": True} | options)


def test_finite_difference_errors_at_a_bound_are_within_twice_the_exact_ones(monkeypatch):
    model, data = fastirl.datasets.careers()
    options = {"estimate_discount": True, "bounds": {"discount": (0.99, 1)}}
    expected = fastirl.fit(model.with_discount(0.995), data, **options).se
    monkeypatch.setattr(Tabular, "with_discount_feature", lambda self, theta: None)
    fit = fastirl.fit(model.with_discount(0.995), data, **options)
    assert fit.theta["discount"] == 0.99
    assert (fit.se / expected).between(0.9, 2).all()
