"""The correction of the attenuation that estimated transitions cause."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from round_trip import assert_round_trip
from scipy import stats

import fastirl
from fastirl import Demonstrations, Pooled, Tabular, datasets
from fastirl.estimation.attenuation import compute_gradient_bias
from fastirl.estimation.estimate import estimate_parameters
from fastirl.inference.score_intervals import ScoreInterval

RING_STATES = np.arange(30)
RING_FEATURES = {
    "state": np.cos(2 * np.pi * RING_STATES / 30),
    "action": np.tile([0, 1.0], (30, 1)),
}


def solve_ring(drift=1):
    """Return the expert on a ring of 30 states, where action 1 shifts the step by `drift`."""
    transitions = np.zeros((30, 2, 30))
    for action in range(2):
        for offset in range(-4, 5):
            transitions[RING_STATES, action, (RING_STATES + offset + drift * action) % 30] += 1 / 9
    model = Tabular(transitions, RING_FEATURES, discount=0.9, start=np.full(30, 1 / 30))
    return model.solve([1, -0.3])


def estimate_ring(data, features=RING_FEATURES):
    return Tabular.from_demonstrations(
        data, features, discount=0.9, states=range(30), actions=range(2)
    )


def fit_ring(seed=0, drift=1, **options):
    data = solve_ring(drift).simulate(100, steps=20, seed=seed)
    return fastirl.fit(estimate_ring(data), data, **options)


def get_summary_text(fit):
    return " ".join(fit.summary().split())


@pytest.fixture(scope="module")
def ring_fit():
    return fit_ring()


def test_estimated_transitions_do_not_attenuate_a_state_coefficient():
    fits = [fit_ring(seed) for seed in range(100)]
    assert np.median([fit.estimate.correction.uncorrected_theta[0] for fit in fits]) < 0.75
    assert np.median([fit.theta["state"] for fit in fits]) == pytest.approx(1, rel=0.15)
    lower, upper = np.transpose([fit.conf_int().loc["state"] for fit in fits])
    assert np.mean(np.isfinite(upper - lower) & (lower <= 1) & (upper >= 1)) >= 0.88


def test_estimated_transitions_keep_the_target_of_a_misspecified_model():
    rng = np.random.default_rng(0)
    transitions, start = rng.dirichlet(np.ones(20), (20, 2)), np.full(20, 1 / 20)
    features = {"state": rng.normal(size=20), "action": np.tile([0, 1.0], (20, 1))}
    offset = 0.5 * rng.normal(size=(20, 2))
    expert = Tabular(transitions, features, discount=0.9, start=start, offset=offset)
    data = expert.solve([1, -0.3]).simulate(20_000, steps=20, seed=0)
    expected = fastirl.fit(Tabular(transitions, features, discount=0.9), data).theta
    model = Tabular.from_demonstrations(data, features, discount=0.9)
    assert_allclose(fastirl.fit(model, data).theta, expected, rtol=0.1)


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_gradient_bias_matches_exact_second_differences(method):
    rng = np.random.default_rng(0)
    features, theta = rng.normal(size=(3, 1)), np.array([2.0])
    options = {"discount": 0.9, "start": [1 / 3] * 3}
    expert = Tabular(rng.dirichlet(np.full(3, 3), (3, 2)), features, **options).solve(theta)
    data = expert.simulate(20, steps=10, seed=0)
    states, actions = np.asarray(data.states), np.asarray(data.actions)
    counts = np.zeros((3, 2, 3))
    np.add.at(counts, (states[:, :-1], actions, states[:, 1:]), 1)
    transitions = counts / counts.sum(axis=2, keepdims=True)

    def compute_gradient(change):
        model = Tabular(transitions + change, features, **options)
        return model.build_loss(data, method).evaluate(theta).gradient

    expected = 0.0
    for state, action, next_state in zip(*counts.nonzero(), strict=True):
        change, row = np.zeros((3, 2, 3)), transitions[state, action]
        change[state, action] = 1e-2 * (np.eye(3)[next_state] - row)
        difference = compute_gradient(change) + compute_gradient(-change) - 2 * compute_gradient(0)
        expected += row[next_state] / (counts[state, action].sum() - 1) * difference / 2e-4
    model = Tabular.from_demonstrations(data, features, **options)
    problem = fastirl.fit(model, data, method=method).estimate.problem
    assert abs(expected[0]) > 0.1
    assert_allclose(compute_gradient_bias(problem, theta, 32), expected, rtol=0.01)


def test_correction_does_not_depend_on_labels_or_episode_order(ring_fit):
    rng = np.random.default_rng(0)
    labels, order = rng.permutation(30), rng.permutation(100)
    states, actions = (
        np.asarray(sequences)[order]
        for sequences in (ring_fit.demonstrations.states, ring_fit.demonstrations.actions)
    )
    data = Demonstrations(labels[states], 1 - actions)
    features = {
        "state": RING_FEATURES["state"][np.argsort(labels)],
        "action": RING_FEATURES["action"][:, ::-1],
    }
    relabeled = fastirl.fit(estimate_ring(data, features), data)
    assert_allclose(relabeled.theta, ring_fit.theta, rtol=1e-5)
    assert_allclose(relabeled.se, ring_fit.se, rtol=1e-5)


def test_log_likelihood_is_uncorrected_at_the_corrected_estimate(ring_fit):
    loss = ring_fit.model.build_loss(ring_fit.demonstrations, "mle")
    assert ring_fit.log_likelihood == pytest.approx(-loss.evaluate(ring_fit.estimate.theta).value)
    assert ring_fit.log_likelihood < -ring_fit.estimate.correction.uncorrected_value - 1
    assert "corrected for attenuation" in get_summary_text(ring_fit)


def test_interval_is_unbounded_if_actions_do_not_affect_the_transitions():
    fits = [fit_ring(seed, drift=0) for seed in range(8)]
    unbounded_fits = [fit for fit in fits if fit.se["state"] == np.inf]
    assert len(unbounded_fits) >= 4
    fit = next(fit for fit in unbounded_fits if np.isfinite(fit.se["action"]))
    assert "unbounded for state: the transitions are too noisy" in get_summary_text(fit)


def test_negligible_correction_is_skipped_without_probes(monkeypatch):
    monkeypatch.delattr("fastirl.estimation.estimate.correct_attenuation")
    model = Tabular.from_demonstrations(
        datasets.folder("bus") / "bus.csv",
        {"RC": "-decision", "theta11": "-0.001 * state * (1 - decision)"},
        episode="bus",
        step="month",
        action="decision",
        structure={0: "increment", 1: "reset"},
        increment="increment",
        where="group == 4 and month > 0",
        states=range(90),
        discount=0.9999,
    )
    fit = fastirl.fit(model, model.demonstrations)
    assert fit.estimate.correction is None
    assert "attenuation" not in fit.summary()


def test_pooled_members_are_corrected_as_in_separate_fits(ring_fit):
    data = solve_ring().simulate(100, steps=20, seed=1)
    model = estimate_ring(data, {f"{name}2": table for name, table in RING_FEATURES.items()})
    pooled = fastirl.fit(Pooled([ring_fit.model, model]), [ring_fit.demonstrations, data])
    assert_allclose(pooled.theta, [*ring_fit.theta, *fastirl.fit(model, data).theta], rtol=1e-4)


def test_refits_are_corrected(ring_fit):
    theta, error = ring_fit.theta["state"], ring_fit.se["state"]
    assert ring_fit.likelihood_ratio_test({"state": theta}).statistic == pytest.approx(0, abs=1e-9)
    assert ring_fit.cross_validate().theta["state"].mean() == pytest.approx(theta, rel=0.15)
    bootstrap = fit_ring(errors="bootstrap", draws=60)
    # A resample has twice the noise in its transitions, so the bootstrap is conservative.
    assert error < bootstrap.se["state"] < 2 * error
    coefficients = ring_fit.profile_discount([0.89, 0.9]).coefficients
    assert coefficients["estimate"].iloc[2] == pytest.approx(theta, rel=1e-4)


def test_corrected_fit_survives_saving(ring_fit, tmp_path):
    loaded = assert_round_trip(ring_fit, tmp_path)
    assert loaded.summary() == ring_fit.summary()
    assert_allclose(loaded.predict()["se"], ring_fit.predict()["se"], rtol=1e-5)


def test_corrected_estimate_stays_within_the_radius(ring_fit):
    uncorrected = estimate_parameters(ring_fit.estimate.problem.without_correction()).theta
    radius = (np.linalg.norm(uncorrected) + np.linalg.norm(ring_fit.theta)) / 2
    assert np.linalg.norm(fit_ring(radius=radius).theta) == pytest.approx(radius, rel=1e-12)


def test_estimate_on_the_boundary_is_corrected_along_it():
    constrained = fit_ring(radius=0.7)
    uncorrected = constrained.estimate.correction.uncorrected_theta
    assert constrained.status == "boundary"
    assert np.linalg.norm(constrained.theta) == pytest.approx(0.7)
    assert constrained.theta["state"] > uncorrected[0] + 0.01


def test_matrix_free_fit_is_corrected_like_a_dense_one(ring_fit, monkeypatch):
    monkeypatch.setattr("fastirl.models.tabular.fitting.loss.MAX_DENSE_PARAMETERS", 1)
    fit = fit_ring()
    assert fit.estimate.problem.build_loss().info.is_matrix_free
    assert_allclose(fit.theta, ring_fit.theta, rtol=1e-3)
    assert_allclose(fit.se, ring_fit.se, rtol=1e-2)


def test_fit_that_is_too_wide_to_correct_has_no_interval(monkeypatch):
    monkeypatch.setattr("fastirl.estimation.estimate.MAX_CORRECTED_PARAMETERS", 1)
    fit = fit_ring()
    assert fit.estimate.correction is None and np.isinf(fit.se).all()
    assert "that bias is not corrected" in get_summary_text(fit)


def test_score_interval_is_skewed_away_from_zero(ring_fit):
    theta = ring_fit.theta["state"]
    lower, upper = ring_fit.conf_int().loc["state"]
    assert upper - theta > 1.5 * (theta - lower) > 0
    assert "come from the score test" in get_summary_text(ring_fit)


def test_score_interval_is_not_much_wider_than_the_wald_interval():
    fits = [fit_ring(seed) for seed in range(8)]
    ratios = [np.ptp(fit.conf_int().loc["state"]) / (3.92 * fit.se["state"]) for fit in fits]
    assert 1 <= np.median(ratios) < 1.3


def test_summary_explains_an_unbounded_interval_with_a_finite_error():
    fits = (fit_ring(seed, drift=0) for seed in range(40))
    fit = next(
        fit
        for fit in fits
        if np.isfinite(fit.se["state"]) and np.isinf(fit.conf_int().loc["state", "upper"])
    )
    assert "unbounded for state: the transitions are too noisy" in get_summary_text(fit)


def make_random_expert(scale, state_scale=0):
    """Return an expert on 12 states, its features, and its coefficients."""
    rng = np.random.default_rng(0)
    transitions, features = rng.dirichlet(np.full(12, 0.5), (12, 2)), rng.normal(size=(12, 2, 2))
    features += state_scale * rng.normal(size=(12, 1, 2))
    model = Tabular(transitions, features, discount=0.9, start=np.full(12, 1 / 12))
    theta = scale * np.array([1.0, -0.5])
    return model.solve(theta), features, theta


def compute_coverage(fits, theta):
    lower, upper = np.transpose([fit.conf_int() for fit in fits], (2, 0, 1))
    return np.mean((lower <= theta) & (theta <= upper))


@pytest.mark.filterwarnings("ignore::fastirl.FitWarning")
def test_intervals_cover_if_unseen_pairs_are_wrongly_assumed_to_stay(monkeypatch):
    expert, features, theta = make_random_expert(scale=8, state_scale=5)
    samples = [expert.simulate(50, steps=10, seed=seed) for seed in range(12)]
    models = [
        Tabular.from_demonstrations(data, features, discount=0.9, unseen="stay") for data in samples
    ]
    fits = list(map(fastirl.fit, models, samples, strict=True))
    assert compute_coverage(fits, theta) >= 0.9
    assert "observed once or never" in get_summary_text(fits[0])
    monkeypatch.setattr(
        "fastirl.inference.fit_state.add_rare_transition_error", lambda _, covariance: covariance
    )
    assert compute_coverage(list(map(fastirl.fit, models, samples, strict=True)), theta) < 0.6


def test_unseen_pair_that_cannot_matter_leaves_the_errors_unchanged():
    expert, features, _ = make_random_expert(scale=1)
    data = expert.simulate(200, steps=10, seed=0)
    features = np.concatenate([features, np.zeros((12, 1, 2))], axis=1)
    options = {"discount": 0.9, "actions": range(3)}
    excluded = Tabular.from_demonstrations(data, features, allowed="action < 2", **options)
    offset = np.tile([0, 0, -200.0], (12, 1))
    assumed = Tabular.from_demonstrations(data, features, offset=offset, unseen="stay", **options)
    assert_allclose(fastirl.fit(assumed, data).se, fastirl.fit(excluded, data).se, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::fastirl.FitWarning")
def test_intervals_cover_for_a_nearly_deterministic_expert():
    """The transitions come from a separate sample of a nearly uniform policy."""
    expert, features, theta = make_random_expert(scale=15)
    explorer, fits = make_random_expert(scale=0)[0], []
    for seed in range(12):
        exploration = explorer.simulate(40, steps=10, seed=seed)
        model = Tabular.from_demonstrations(exploration, features, discount=0.9)
        fits.append(fastirl.fit(model, expert.simulate(300, steps=10, seed=100 + seed)))
    assert compute_coverage(fits, theta) >= 0.9


def test_single_observations_of_deterministic_transitions_add_no_error():
    successors = (np.arange(40)[:, None] + [1, 7]) % 40
    features = np.random.default_rng(0).normal(size=(40, 2, 1))
    true_model = Tabular(successors, features, discount=0.9, start=np.full(40, 1 / 40))
    states, actions = np.indices((40, 2)).reshape(2, -1)[:, np.arange(100) % 80]
    exploration = Demonstrations(
        np.column_stack([states, successors[states, actions]]), actions[:, None]
    )
    model = Tabular.from_demonstrations(exploration, features, discount=0.9)
    data = true_model.solve([1]).simulate(30, steps=5, seed=0)
    assert_allclose(fastirl.fit(model, data).se, fastirl.fit(true_model, data).se, rtol=1e-6)


def test_many_other_coefficients_do_not_cause_overcorrection():
    """Twelve irrelevant features absorb about 40% of the noise in the 30 choice probabilities."""
    noise = np.random.default_rng(0).normal(size=(12, 30, 2))
    features = RING_FEATURES | {f"x{index}": table for index, table in enumerate(noise)}
    samples = [solve_ring().simulate(100, steps=20, seed=seed) for seed in range(20)]
    estimates = [
        fastirl.fit(estimate_ring(data, features), data).theta["state"] for data in samples
    ]
    assert np.median(estimates) == pytest.approx(1, rel=0.2)


def test_fixed_coefficient_is_not_corrected_or_shifted():
    data = solve_ring().simulate(12, steps=20, seed=3)
    model = Tabular.from_demonstrations(data, RING_FEATURES, discount=0.9, unseen="stay")
    fit = fastirl.fit(model, data, fixed={"action": -0.3})
    assert fit.estimate.correction.uncorrected_theta[1] == fit.theta["action"] == -0.3
    assert fit.se["action"] == 0
    assert "largest correction moves state" in get_summary_text(fit)


def test_score_interval_matches_fieller_interval_of_a_ratio():
    """The ratio is 2 / 1, of independent estimates with standard errors 0.5 and 0.25."""
    error = np.sqrt(0.5**2 + 2**2 * 0.25**2)
    interval = ScoreInterval(2.0, error, np.array([2 * 0.25**2, 0.25**2]), [-np.inf, np.inf])
    for limit in interval.find_limits(1.96):
        assert abs(2 - limit) == pytest.approx(1.96 * np.hypot(0.5, limit * 0.25))
    assert interval.compute_p_value(np.inf) == pytest.approx(2 * stats.norm.sf(2 / 0.5))
    assert interval.find_limits(4.1) == (-np.inf, np.inf)


def test_counterfactual_error_of_a_curved_function_has_no_step_bias(ring_fit):
    """At the estimate, the new coefficient has zero slope and a large curvature."""
    theta = ring_fit.theta["action"]
    curved, constant = (
        ring_fit.counterfactual(theta={"action": change}).table("rewards")
        for change in (lambda value: 1e3 * (value - theta) ** 2, 0.0)
    )
    assert_allclose(curved["after_se"], constant["after_se"], rtol=1e-6, atol=1e-9)


def fit_grid(slip_probability, theta, seed):
    """Fit 1,000 episodes that cross an 8 x 8 grid, and miss some pairs far from their path."""
    rows, columns = np.indices((8, 8)).reshape(2, -1)
    moves = [
        np.eye(64)[8 * np.clip(rows + down, 0, 7) + np.clip(columns + right, 0, 7)]
        for down, right in [(-1, 0), (0, 1), (1, 0), (0, -1)]
    ]
    transitions = np.stack(moves, axis=1)
    transitions += slip_probability * (transitions.mean(axis=1, keepdims=True) - transitions)
    features = {"progress": (rows + columns) / 8, "up": np.tile([1.0, 0, 0, 0], (64, 1))}
    true_model = Tabular(transitions, features, horizon=20, start=np.eye(64)[0])
    data = true_model.solve(theta).simulate(1000, seed=seed)
    model = Tabular.from_demonstrations(
        data, features, horizon=20, states=range(64), actions=range(4), unseen="stay"
    )
    return fastirl.fit(model, data), fastirl.fit(true_model, data)


def test_unseen_pairs_of_a_deterministic_grid_keep_the_errors_small():
    fit, known_fit = fit_grid(0.0, [1, -0.3], seed=0)
    assert "unseen pairs" in get_summary_text(fit)
    assert (fit.se < 3 * known_fit.se).all()


def test_finite_intervals_cover_if_a_single_observation_was_a_slip():
    theta = np.array([3, -0.3])
    fits = [fit_grid(0.2, theta, seed)[0] for seed in range(8)]
    assert np.isfinite([fit.se for fit in fits]).all()
    assert compute_coverage(fits, theta) >= 0.9
