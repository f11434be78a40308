"""Sampled models, against exact tabular and linear-quadratic fits."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from quadratic_models import THETA, A, B, compute_finite_differences, make_point_mass_model
from round_trip import assert_round_trip
from scipy.stats import norm

import fastirl
from fastirl import FitError, InputError, Sampled

GAUSSIAN_THETA = np.array([0.8, -0.5])


def make_gaussian_problem(seed, start_count=5, draw_count=400, episode_count=60):
    """Return a model and data with Gaussian totals, whose mean shifts by theta under tilting."""
    rng = np.random.default_rng(seed)
    centers = 3 * rng.normal(size=(start_count, 1, 2))
    model = Sampled(centers + rng.normal(size=(start_count, draw_count, 2)))
    return model, model.demonstrations(
        centers + GAUSSIAN_THETA + rng.normal(size=(start_count, episode_count, 2))
    )


def compute_feature_totals(successors, features, initial_states, actions):
    """Return the feature totals of action sequences."""
    states, totals = initial_states, 0.0
    for step_actions in actions.T:
        totals, states = totals + features[states, step_actions], successors[states, step_actions]
    return totals


@pytest.fixture(scope="module")
def tabular_problem():
    rng = np.random.default_rng(0)
    successors, features = rng.integers(0, 6, (6, 3)), rng.normal(size=(6, 3, 3))
    model = fastirl.Tabular(successors, features, horizon=6, temperature=2.0)
    expert = model.changed(start=np.array([0.5, 0.3, 0.2, 0, 0, 0])).solve([0.6, -0.4, 0.2])
    data = expert.simulate(400, seed=0)
    totals = compute_feature_totals(successors, features, data.states[:, 0], data.actions)
    return model, data, totals, successors, features


@pytest.mark.parametrize("options", [{}, {"method": "minmax", "penalty": 0.3}, {"penalty": 0.3}])
def test_exhaustive_draws_match_tabular_model(tabular_problem, options):
    exact_model, data, totals, successors, features = tabular_problem
    trajectories = np.array(list(itertools.product(range(3), *[range(3)] * 6)))
    draw_totals = compute_feature_totals(
        successors, features, trajectories[:, 0], trajectories[:, 1:]
    )
    model = Sampled(
        draw_totals,
        starts=trajectories[:, 0],
        weights=np.full(len(trajectories), 3**6),
        temperature=2.0,
    )
    observed = model.demonstrations(totals, starts=data.states[:, 0])
    exact = fastirl.fit(exact_model, data, errors="sandwich", **options)
    fit = fastirl.fit(model, observed, errors="sandwich", **options)
    assert_allclose(fit.theta, exact.theta, rtol=1e-7)
    assert_allclose(fit.error_parts["sampling"], exact.se, rtol=1e-6)
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, rel=1e-9)
    for name in ("objective", "gradient", "hessian"):
        assert_allclose(getattr(fit.solution, name), getattr(exact.solution, name), rtol=1e-6)
    actual, expected = (fastirl.compare(result.model, result, [0, 1, 0]) for result in (fit, exact))
    for name in ("kl", "reverse_kl", "hellinger"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-6)


def test_monte_carlo_error_matches_deviation_from_exact_fit(tabular_problem):
    exact_model, data, totals, successors, features = tabular_problem
    exact = fastirl.fit(exact_model, data).theta
    initial_states = np.arange(3).repeat(300)
    standardized_errors = []
    for seed in range(150):
        actions = np.random.default_rng(seed).integers(0, 3, (900, 6))
        model = Sampled(
            compute_feature_totals(successors, features, initial_states, actions),
            starts=initial_states,
            temperature=2,
        )
        fit = fastirl.fit(model, model.demonstrations(totals, starts=data.states[:, 0]))
        standardized_errors.append((fit.theta - exact) / fit.error_parts["approximation"])
    assert_allclose(np.sqrt(np.mean(np.square(standardized_errors), axis=0)), 1, atol=0.17)


def test_importance_weighted_fit_matches_linear_quadratic_fit():
    rng = np.random.default_rng(0)
    exact_model = make_point_mass_model(horizon=5, noise=None, start=([-2, 0], 0))
    data = exact_model.solve(10 * THETA).simulate(200, seed=0)

    def compute_totals(controls):
        x, totals = np.tile([-2.0, 0.0], (len(controls), 1)), 0.0
        for u in controls.T[:, :, None]:
            totals, x = totals - np.hstack([x - [1, 0], u]) ** 2, x @ A.T + u @ B.T
        return totals

    observed = data.actions[..., 0]
    proposal = norm(observed.mean(axis=0), 1.3 * observed.std(axis=0))
    controls = proposal.rvs((40_000, 5), random_state=rng)
    model = Sampled(compute_totals(controls), log_weights=-proposal.logpdf(controls).sum(axis=1))
    fit = fastirl.fit(model, model.demonstrations(compute_totals(observed)))
    exact = fastirl.fit(exact_model, data)
    errors = fit.error_parts.to_numpy()
    assert (np.abs(fit.theta.to_numpy() - exact.theta.to_numpy()) < 3 * errors[:, 1]).all()
    assert (errors[:, 1] < 0.15 * errors[:, 0]).all()
    assert_allclose(errors[:, 0], exact.se, rtol=0.1)
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=200 * 0.02)


@pytest.mark.parametrize(
    ("start_count", "draw_count", "episode_count"), [(2, 300, 1000), (300, 80, 20)]
)
def test_intervals_cover_when_monte_carlo_error_dominates(start_count, draw_count, episode_count):
    """With many starts, the Monte Carlo error is mostly bias."""
    covered_count, sampling_only_covered_count = 0, 0
    for seed in range(100):
        fit = fastirl.fit(
            *make_gaussian_problem(seed, start_count, draw_count, episode_count), errors="sandwich"
        )
        covered_count += np.sum(np.abs(fit.theta - GAUSSIAN_THETA) < 1.96 * fit.se)
        sampling_only_covered_count += np.sum(
            np.abs(fit.theta - GAUSSIAN_THETA) < 1.96 * fit.error_parts["sampling"]
        )
    assert covered_count >= 182
    assert sampling_only_covered_count < 160


def test_intervals_cover_with_heavy_tailed_importance_weights():
    """An expert with twice the standard deviation of the draws gives infinite-variance weights.

    The coverage of the jackknife alone is below 80%.
    """
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(150):
        model = Sampled(rng.normal(size=(2000, 1)) ** 2)
        data = model.demonstrations(rng.normal(0, 2, (2000, 1)) ** 2)
        fit = fastirl.fit(model, data, errors="hessian")
        covered_count += abs(fit.theta["x0"] - 3 / 8) < 1.96 * fit.se["x0"]
    assert covered_count >= 135


def test_solution_rejects_theta_with_low_effective_sample_size():
    model, data = make_gaussian_problem(0)
    fit, distant_theta = fastirl.fit(model, data), [9.0, 9.0]
    assert model.solve(distant_theta).effective_sample_size.max() < 5
    for query in (
        lambda: model.solve(distant_theta).objective,
        lambda: fastirl.compare(model, distant_theta, fit),
        lambda: fit.counterfactual(theta=distant_theta).welfare,
    ):
        with pytest.raises(InputError, match="too few effective draws"):
            query()


def test_compare_gives_same_divergences_for_policy_array_and_theta():
    model, _ = make_gaussian_problem(0)
    by_array = fastirl.compare(model, model.solve(GAUSSIAN_THETA).policy, [0, 0])
    by_theta = fastirl.compare(model, GAUSSIAN_THETA, [0, 0])
    assert_allclose([by_array.kl, by_array.hellinger], [by_theta.kl, by_theta.hellinger])


def test_constructor_accepts_ragged_list_of_draws():
    rng = np.random.default_rng(0)
    tables = [rng.normal(size=(count, 2)) for count in (90, 60)]
    log_weights = [rng.random(count) for count in (90, 60)]
    ragged = Sampled(tables, starts=["a", "b"], log_weights=log_weights)
    flat = Sampled(
        np.vstack(tables), starts=["a"] * 90 + ["b"] * 60, log_weights=np.hstack(log_weights)
    )
    pd.testing.assert_series_equal(
        ragged.solve(GAUSSIAN_THETA).values, flat.solve(GAUSSIAN_THETA).values
    )
    with pytest.raises(InputError, match="an array for each start"):
        Sampled(tables, log_weights=log_weights[::-1])


@pytest.mark.parametrize("errors", ["sandwich", "hessian", "bhhh", "bootstrap"])
def test_covariance_estimators_include_monte_carlo_error(errors):
    model, data = make_gaussian_problem(0, draw_count=3000, episode_count=1000)
    fit, robust = fastirl.fit(model, data, errors=errors, draws=150), fastirl.fit(model, data)
    assert_allclose(fit.error_parts, robust.error_parts, rtol=0.17)
    assert (fit.se > 1.2 * fit.error_parts["sampling"]).all()


def test_loss_derivatives_and_solution_match_direct_evaluation():
    rng = np.random.default_rng(0)
    starts = rng.choice(["a", "b", "c"], 90)
    weights = np.append(rng.exponential(size=89), 0)
    model = Sampled(rng.normal(size=(90, 2)), starts=starts, weights=weights, temperature=0.5)
    data = model.demonstrations(rng.normal(size=(3, 2)), starts=list("cab"), weights=[2, 3, 0])
    loss = model.build_loss(data, "mle")
    assert_allclose(
        loss.evaluate(GAUSSIAN_THETA).gradient,
        compute_finite_differences(lambda t: loss.evaluate(t).value, GAUSSIAN_THETA),
        rtol=1e-7,
    )
    assert_allclose(
        loss.evaluate(GAUSSIAN_THETA).hessian,
        compute_finite_differences(lambda t: loss.evaluate(t).gradient, GAUSSIAN_THETA),
        rtol=1e-7,
    )
    tilted = weights * np.exp(model.totals @ GAUSSIAN_THETA / 0.5)
    solution, is_start_b = model.solve(GAUSSIAN_THETA), starts == "b"
    assert_allclose(solution.policy[is_start_b], tilted[is_start_b] / tilted[is_start_b].sum())
    assert solution.values["b"] == pytest.approx(0.5 * np.log(tilted[is_start_b].mean()))
    effective_sample_size = tilted[is_start_b].sum() ** 2 / (tilted[is_start_b] ** 2).sum()
    assert solution.effective_sample_size["b"] == pytest.approx(effective_sample_size)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("shift", [2.7, 8.0])
def test_fit_rejects_low_effective_sample_size(method, shift):
    rng = np.random.default_rng(0)
    model = Sampled(rng.normal(size=(1000, 2)))
    data = model.demonstrations(rng.normal(size=(50, 2)) + np.array([shift, 0]))
    with pytest.raises(FitError, match="too few effective draws"):
        fastirl.fit(model, data, method=method)


def test_feature_constant_in_draws_is_unidentified_or_rejected():
    rng = np.random.default_rng(0)
    model = Sampled({"common": rng.normal(size=500), "rare": np.zeros(500)})
    observed = {"rare": np.zeros(40), "common": rng.normal(size=40)}
    assert np.isinf(fastirl.fit(model, model.demonstrations(observed)).se).tolist() == [False, True]
    observed["rare"][0] = 1
    with pytest.raises(FitError, match="same total of rare"):
        fastirl.fit(model, model.demonstrations(observed))


def test_feature_constant_within_start_is_unidentified():
    totals = np.random.default_rng(0).normal(size=(4, 200, 1))
    by_start = np.broadcast_to(1e5 * np.arange(4)[:, None, None] / 7, totals.shape)
    model = Sampled(np.dstack([totals, by_start, 3 * totals + by_start]))
    assert fastirl.identify(model).rank == 1
    fit = fastirl.fit(model, model.solve([0.4, 0, 0]).simulate(300, seed=0))
    assert fit.combinations.index.tolist() == ["x0 + 3*x2"]
    assert abs(fit.combinations["estimate"].item() - 0.4) < 3 * fit.combinations["se"].item()


def test_data_frame_columns_match_by_name_and_round_trip(tmp_path):
    model, data = make_gaussian_problem(0)
    draws = pd.DataFrame(model.totals, columns=["a", "b"]).assign(prompt=model.draw_start_labels)
    observed = pd.DataFrame(data.actions[:, 0], columns=["a", "b"]).assign(prompt=data.states[:, 0])
    for frame in (draws, observed):
        frame["prompt"] = "prompt " + frame["prompt"].astype(str)
    frame_model = Sampled(draws.sample(frac=1, random_state=0), starts="prompt")
    fit = fastirl.fit(
        frame_model, frame_model.demonstrations(observed[["prompt", "b", "a"]], starts="prompt")
    )
    array_fit = fastirl.fit(model, data)
    assert_allclose([fit.theta, fit.se], [array_fit.theta, array_fit.se], rtol=1e-7)
    assert "effective sample size" in assert_round_trip(fit, tmp_path).summary()
    assert_round_trip(array_fit, tmp_path)


def test_plan_and_certificate_account_for_monte_carlo_error():
    fit = fastirl.fit(*make_gaussian_problem(0))
    sampling_error, monte_carlo_error = fit.error_parts.loc["x0"]
    halved = fastirl.plan(fit, se={"x0": np.hypot(sampling_error / 2, monte_carlo_error)})
    assert halved.episodes == 1200
    with pytest.raises(InputError, match="Take more draws"):
        fastirl.plan(fit, se=monte_carlo_error / 2)
    certificate = fit.certificate()
    assert certificate.excess_kl == np.inf
    assert "does not apply" in certificate.failures[0]
    assert 0 < certificate.asymptotic_estimate < 0.1


def test_fit_supports_prediction_counterfactual_and_report(tmp_path):
    fit = fastirl.fit(*make_gaussian_problem(0))
    assert_allclose(fit.predict().groupby("start")["probability"].sum(), 1)
    totals = fit.counterfactual(theta={"x0": 0}).table("totals").set_index("feature")
    assert totals.loc["x0", "change"] == pytest.approx(-0.8, abs=0.2)
    pytest.importorskip("matplotlib")
    fit.report(tmp_path / "fit.html")
    assert "Effective sample size" in (tmp_path / "fit.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"totals": [1.0, 2.0]}, r"totals has shape \(2,\)"),
        ({"totals": {"a": [1, np.nan, 2]}}, "In draw 1 .*'a' is nan"),
        ({"totals": {"a": [1, 2], "b": [1]}}, "have shapes"),
        ({"totals": {"a": ["x", "y"]}}, "'a' must hold real numbers"),
        ({"starts": [0, 0]}, "starts has shape"),
        ({"starts": ["a", "a", "b"]}, "Start 'b' has 1 draw "),
        ({"starts": ["a", None, "a"]}, "draw 1 .*start is missing"),
        ({"starts": "prompt"}, "no column 'prompt'"),
        ({"weights": [1, -1, 1]}, "draw 1 .*weights is -1"),
        ({"log_weights": [0, np.inf, 0]}, "log_weights is inf"),
        ({"weights": [1, 1, 1], "log_weights": [0, 0, 0]}, "not both"),
    ],
)
def test_constructor_rejects_invalid_draws(arguments, message):
    with pytest.raises(InputError, match=message):
        Sampled(**{"totals": {"a": [1, 2, 3]}} | arguments)


def test_invalid_demonstrations_and_mismatched_draws_are_rejected():
    model = Sampled({"a": [1, 2, 3, 4]}, starts=["north", "north", "south", "south"])
    with pytest.raises(InputError, match="Pass the start of each"):
        model.demonstrations({"a": [1]})
    with pytest.raises(InputError, match=r"'nort', which has no draws\. The nearest is 'north'"):
        model.demonstrations({"a": [1]}, starts=["nort"])
    with pytest.raises(InputError, match="no column 'a'"):
        model.demonstrations({"b": [1]}, starts=["north"])
    with pytest.raises(InputError, match=r"model\.demonstrations"):
        fastirl.fit(model, fastirl.Demonstrations([[0, 1]], [[1, 0]]))
    with pytest.raises(InputError, match="same draws"):
        fastirl.compare(model, [0], Sampled({"a": [1, 2]}).solve([0]))
