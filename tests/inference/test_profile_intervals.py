"""Profile-likelihood intervals, and the other safeguards for small samples."""

import numpy as np
import pytest
from round_trip import assert_round_trip, rewrite_archive
from scipy import sparse, stats
from scipy.optimize import brentq, minimize
from scipy.special import log_expit
from small_models import (
    assert_allclose,
    assert_input_error,
    make_one_step_episodes,
    make_one_step_model,
)

import fastirl
from fastirl import Demonstrations, Tabular
from fastirl.optimize.objective import Objective

ignore_fit_warnings = pytest.mark.filterwarnings("ignore::fastirl.FitWarning")


def make_grid_transitions():
    """Return a 5 x 5 grid on which a move takes a uniformly random direction 20% of the time."""
    transitions = np.zeros((25, 4, 25))
    for state in range(25):
        for direction, offset in enumerate([(-1, 0), (0, 1), (1, 0), (0, -1)]):
            row, column = np.clip(np.add(divmod(state, 5), offset), 0, 4)
            transitions[state, :, 5 * row + column] += 0.8 * (np.arange(4) == direction) + 0.05
    return transitions


def fit_logistic_regression(**options):
    """Return a fit to 40 nearly separated choices, and its objective as a NumPy function."""
    rng = np.random.default_rng(1)
    x = np.c_[np.ones(40), rng.normal(size=(40, 2))]
    choices = (rng.logistic(size=40) < x @ [0.3, 4, -1]).astype(int)
    model = make_one_step_model(np.stack([0 * x, x], axis=1))
    fit = fastirl.fit(model, make_one_step_episodes(np.arange(40), choices), **options)
    l2_weight = 40 * options.get("penalty", 0)

    def compute_objective(theta):
        return l2_weight * theta @ theta / 2 - log_expit((2 * choices - 1) * (x @ theta)).sum()

    return fit, compute_objective


def compute_likelihood_ratio(fit, compute_objective, index, value):
    """Return twice the increase of the objective when coefficient `index` is fixed at `value`."""
    theta = fit.theta.to_numpy()
    result = minimize(
        lambda others: compute_objective(np.insert(others, index, value)), np.delete(theta, index)
    )
    return 2 * (result.fun - compute_objective(theta))


def fit_rare_choice():
    """Return a fit in which "common" has 400 decisions, and "rare" one exception in 30."""
    model = make_one_step_model([[[0, 0], [1, 0]], [[0, 0], [0, 1]]], names=["common", "rare"])
    data = make_one_step_episodes([0, 0, 1, 1], [0, 1, 0, 1], weights=[150, 250, 1, 29])
    return fastirl.fit(model, data)


@pytest.mark.parametrize("penalty", [0, 0.01])
@pytest.mark.parametrize("errors", ["hessian", "robust"])
def test_profile_limits_are_where_the_scaled_ratio_is_critical(errors, penalty):
    fit, compute_objective = fit_logistic_regression(errors=errors, penalty=penalty)
    scales = fit.se / fit_logistic_regression(errors="hessian", penalty=penalty)[0].se
    quantile = (stats.t(39) if errors == "robust" else stats.norm).ppf(0.95)
    for index, (lower, upper) in enumerate(fit.conf_int(0.9, method="profile").to_numpy()):
        assert lower < fit.theta.iloc[index] < upper
        for limit in (lower, upper):
            ratio = compute_likelihood_ratio(fit, compute_objective, index, limit)
            assert ratio == pytest.approx((quantile * scales.iloc[index]) ** 2, rel=1e-4)


def test_profile_respects_the_domain_of_the_loss():
    """The number of steps is geometric, and the value is infinite unless theta is negative."""
    model = Tabular([[0, 1], [1, 1]], {"wait": [[1, 0], [0, 0]]}, terminal=[1])
    fit = fastirl.fit(model, Demonstrations([[0] * 10], [[0] * 9 + [1]]), errors="hessian")
    assert fit.conf_int(method="wald")["upper"].item() > 0

    def compute_excess(theta):
        drop = 9 * np.log(0.9) + np.log(0.1) - 9 * theta - np.log(-np.expm1(theta))
        return 2 * drop - stats.chi2(1).ppf(0.95)

    expected = [brentq(compute_excess, np.log(0.9), end) for end in (-9, -1e-9)]
    assert_allclose(fit.conf_int(method="profile").loc["wait"], expected, 1e-5)


def test_default_profiles_only_the_non_quadratic_coefficient():
    fit = fit_rare_choice()
    for level in (0.8, 0.95):
        default, wald, profile = (fit.conf_int(level, name) for name in ("auto", "wald", "profile"))
        assert default.equals(fit.conf_int(level))
        assert_allclose(default.loc["common"], wald.loc["common"])
        assert_allclose(default.loc["rare"], profile.loc["rare"])
        assert profile.loc["rare", "upper"] > wald.loc["rare", "upper"] + 0.3


@pytest.mark.parametrize("errors", ["hessian", "bhhh", "sandwich"])
def test_textbook_errors_keep_wald_intervals(errors):
    fit, _ = fit_logistic_regression(errors=errors)
    assert fit.conf_int().equals(fit.conf_int(method="wald"))


def test_large_sample_needs_no_evaluation_for_its_intervals(monkeypatch):
    model = make_one_step_model([[[0], [1]]])
    fit = fastirl.fit(model, make_one_step_episodes([0, 0], [0, 1], weights=[400, 600]))
    expected = fit.conf_int(method="wald")
    monkeypatch.delattr(Objective, "evaluate")
    assert fit.conf_int().equals(expected)


def test_every_output_shows_the_profile_interval(tmp_path):
    original = fit_rare_choice()
    expected = original.conf_int().to_numpy()
    for fit in (original, assert_round_trip(original, tmp_path)):
        (row,) = (line for line in fit.summary().splitlines() if line.startswith("rare "))
        assert_allclose(np.array(row.split()[-2:], float), expected[1], 1e-4)
        assert "far from quadratic in rare." in fit.summary()
        assert_allclose(fastirl.side_by_side([fit]).table[["lower", "upper"]], expected)
        assert_allclose(
            np.array(fit.plot().axes[0].collections[0].get_segments())[..., 0], expected
        )
        assert_allclose(fit.conf_int(0.8), original.conf_int(0.8), 1e-6)


def test_file_without_profile_intervals_keeps_its_wald_intervals(tmp_path):
    fit = fit_rare_choice()
    fit.save(tmp_path / "new.fit")
    rewrite_archive(
        tmp_path / "new.fit",
        tmp_path / "old.fit",
        lambda document, *_: document.pop("profile_intervals"),
    )
    assert_allclose(fastirl.load(tmp_path / "old.fit").conf_int(), fit.conf_int(method="wald"))


def test_profile_p_value_is_that_of_the_likelihood_ratio_test():
    fit, _ = fit_logistic_regression()
    p_values = fit.default_profiles[:, 2]
    assert np.isfinite(p_values[1])
    for index in np.flatnonzero(np.isfinite(p_values)):
        expected = fit.likelihood_ratio_test({fit.model.names[index]: 0}).p_value
        assert p_values[index] == pytest.approx(expected, rel=1e-4)


def test_profile_limit_is_infinite_where_the_likelihood_levels_off():
    """As the reward grows, the first choice becomes certain and the second stays a tie."""
    model = Tabular(
        [[1, 2], [3, 3], [3, 3], [3, 3]],
        {"x": [[0, 0], [0, 1], [1, 1], [0, 0]]},
        terminal=[3],
    )
    data = make_one_step_episodes([0, 0], [0, 1], weights=[9, 11])
    fit = fastirl.fit(model, data)
    lower, upper = fit.conf_int().loc["x"]
    assert -np.inf < lower < fit.theta["x"] and upper == np.inf and fit.se["x"] < np.inf
    ax = fit.plot().axes[0]
    assert np.isfinite(ax.collections[0].get_segments()).all()
    assert ">" in [line.get_marker() for line in ax.lines]


def test_conf_int_rejects_invalid_methods():
    fit, _ = fit_logistic_regression(radius=0.5)
    assert fit.conf_int().equals(fit.conf_int(method="wald"))
    with assert_input_error("radius", "wald"):
        fit.conf_int(method="profile")
    with assert_input_error("method", "profile"):
        fit.conf_int(method="likelihood")


@pytest.mark.parametrize("cluster_count", [2, 3])
def test_intervals_account_for_very_few_declared_clusters(cluster_count):
    """Each cluster of 50 episodes has its own choice probability, uniform on (0.3, 0.7)."""
    model = Tabular([[0, 0]], {"x": [[1, 0]]}, horizon=10)
    clusters, is_covered = np.repeat(np.arange(cluster_count), 50), []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        probabilities = rng.uniform(0.3, 0.7, cluster_count)[clusters]
        actions = (rng.random((len(clusters), 10)) > probabilities[:, None]).astype(int)
        fit = fastirl.fit(model, Demonstrations(np.zeros_like(actions), actions, clusters=clusters))
        lower, upper = fit.conf_int().loc["x"]
        is_covered.append(-np.inf < lower <= 0 <= upper < np.inf)
    assert fit.uncertainty.degrees_of_freedom == cluster_count - 1
    assert np.mean(is_covered) >= 0.88


@ignore_fit_warnings
def test_finite_intervals_cover_for_a_nearly_deterministic_expert():
    """An expert at temperature 0.004 gives 30 episodes on a 5 x 5 grid, in 80 samples."""
    rows, columns = np.indices((5, 5)).reshape(2, -1)
    features = np.column_stack([rows / 4, columns / 4, np.arange(25) == 12, np.arange(25) == 24])
    model = Tabular(
        make_grid_transitions(), features, horizon=12, temperature=0.004, start=np.eye(25)[0]
    )
    true_theta = np.array([0.5, 0.5, -1, 0.5])
    expert, finite_counts, covered_counts = model.solve(true_theta), np.zeros(4), np.zeros(4)
    for seed in range(80):
        lower, upper = fastirl.fit(model, expert.simulate(30, seed=seed)).conf_int().to_numpy().T
        is_finite = np.isfinite(lower) & np.isfinite(upper)
        finite_counts += is_finite
        covered_counts += is_finite & (lower <= true_theta) & (true_theta <= upper)
    assert (finite_counts >= 20).all()
    assert (covered_counts >= 0.88 * finite_counts).all(), (covered_counts, finite_counts)


def test_unvisited_state_does_not_converge_to_an_extreme_reward():
    """The true rewards are within 3 of 0, but the loss has a minimum with a reward of 1,973."""
    model = Tabular(make_grid_transitions(), sparse.eye_array(25), horizon=10, start=np.eye(25)[0])
    data = model.solve(np.random.default_rng(0).normal(size=25)).simulate(30, seed=0)
    assert 24 not in np.ravel(data.states)
    with pytest.warns(fastirl.FitWarning, match="never visit.* ranking of states may be"):
        fit = fastirl.fit(model, data)
    assert fit.status == "unbounded"
    assert fit.identification.divergent_directions[24].any()
    assert np.isfinite(fit.theta).all()
    regularized = fastirl.fit(model, data, penalty=0.01)
    assert regularized.status == "converged" and np.ptp(regularized.theta) < 10
