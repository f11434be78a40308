"""The finite-sample certificate."""

import itertools

import numpy as np
import pytest
from corridor_models import UNIFORM_START, make_corridor_model
from enumeration import FINITE_HORIZON_KINDS, make_random_problem
from scipy.optimize import brentq, minimize
from scipy.stats import binom
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    make_one_step_episodes,
    make_one_step_model,
    make_waiting_episodes,
    make_waiting_model,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import theory
from fastirl.base.finite_mdp import OutcomeCounts
from fastirl.experiments.common import RADIUS, TRUE_THETA, build_gridworld, build_gridworld_problem
from fastirl.inference.certificate import ConfidenceBox, WorstCaseExcessKl
from fastirl.inference.finite_sample import compute_betting_upper_bound, is_multinomial_rejected


def build_confidence_box(fit, confidence=0.95):
    mdp = fit.model.process()
    decisions = mdp.index_decisions(fit.demonstrations)
    return ConfidenceBox(fit.estimate.problem, mdp, decisions, confidence=confidence, seed=0)


def test_betting_upper_bound_solves_log_wealth_equation():
    values = np.random.default_rng(0).uniform(-3, 1, 200)
    bet_fraction = 2 * np.sqrt(2 * 4 / 200)

    def compute_log_wealth_margin(mean):
        return np.log(1 - bet_fraction + bet_fraction * (2 - values) / (2 - mean)).sum() - 4

    assert_allclose(
        compute_betting_upper_bound(values, 2.0, 4.0),
        brentq(compute_log_wealth_margin, values.mean(), 1.999),
    )
    assert compute_betting_upper_bound(np.full(5, 2.0), 2.0, 4.0) == 2.0


@pytest.mark.parametrize(
    ("trial_count", "probability"), [*itertools.product((1, 10, 300), (0.01, 0.5, 0.97))]
)
def test_betting_upper_bound_has_nominal_coverage_for_bernoulli_mean(trial_count, probability):
    success_counts = np.arange(trial_count + 1)
    upper_bounds = np.array(
        [
            compute_betting_upper_bound(
                1.0 * (np.arange(trial_count) < success_count), 1.0, np.log(20)
            )
            for success_count in success_counts
        ]
    )
    assert (
        binom.pmf(success_counts, trial_count, probability) @ (upper_bounds < probability) <= 0.05
    )


@pytest.mark.parametrize("seed", range(30))
def test_certificate_bounds_true_excess_kl_for_arbitrary_expert(seed):
    problem = make_random_problem(
        seed, ending=FINITE_HORIZON_KINDS[seed % len(FINITE_HORIZON_KINDS)], start=True
    )
    model, rng = problem.build_model(), np.random.default_rng(seed)
    weights = model.dynamics.is_allowed * rng.uniform(0.05, 1, model.dynamics.space.shape)
    expert = weights / np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    data = theory.simulate(model, expert, (30, 3000)[seed // 15], seed=seed)
    # A large penalty biases theta, and the bound must still hold.
    fit = fastirl.fit(model, data, penalty=(0.01, 1)[seed % 3 == 0])
    certificate = fit.certificate(0.999, radius=2.0)
    assert certificate.bounds and not certificate.failures
    true_excess_kl = theory.excess_kl(model, expert, fit, radius=2.0)
    assert min(certificate.bounds.values()) >= true_excess_kl - 1e-9


@pytest.mark.parametrize("discount", [1.0, 0.7])
def test_confidence_box_concentrates_on_expert_feature_mean(discount):
    model = make_corridor_model(horizon=5, discount=discount)
    expert = np.random.default_rng(0).dirichlet([2, 2], (5, 5))
    box = build_confidence_box(fastirl.fit(model, theory.simulate(model, expert, 50_000, seed=0)))
    reference_mean = model.solve(box.reference_theta).gradient
    mean_difference = (theory.feature_mean(model, expert) - reference_mean) @ box.axes
    assert (np.abs(mean_difference - box.center) < box.half_widths).all()
    assert (box.half_widths < 0.03).all()


@pytest.mark.parametrize("radius", [0.8, 10.0])
def test_corner_bound_equals_maximum_excess_kl_over_box(radius):
    model = make_corridor_model(horizon=5, temperature=0.7)
    fit = fastirl.fit(model, simulate_corridor_episodes(400, 5))
    box, excess_kls = build_confidence_box(fit), []
    norm_constraint = {"type": "ineq", "fun": lambda theta: radius**2 - theta @ theta}
    for signs in itertools.product((-1, 1), repeat=3):
        corner = np.linalg.solve(box.axes.T, box.center + signs * box.half_widths)
        mean = model.solve(box.reference_theta).gradient + 0.7 * corner

        def compute_loss(theta, mean=mean):
            return (model.solve(theta).objective - theta @ mean) / 0.7

        min_loss = minimize(compute_loss, np.zeros(3), constraints=norm_constraint, tol=1e-13).fun
        excess_kls.append(compute_loss(fit.estimate.theta) - min_loss)
    assert 1 - 1e-7 <= fit.certificate(radius=radius).bounds["corners"] / max(excess_kls) <= 1.002


def test_closed_form_and_cross_polytope_bounds_exceed_corner_bound():
    model = build_gridworld()
    fit = fastirl.fit(model, model.solve(TRUE_THETA).simulate(100_000, seed=0))
    bounds = fit.certificate().bounds
    assert bounds["corners"] < bounds["closed form"] < 1.3 * bounds["corners"]
    worst_case = WorstCaseExcessKl(model, build_confidence_box(fit), fit.estimate.theta, 13.0)
    cross_polytope_bound = worst_case.compute_convex_hull_bound(
        4 * np.vstack([np.eye(4), -np.eye(4)])
    )
    assert bounds["corners"] < cross_polytope_bound < 5 * bounds["corners"]


@pytest.mark.parametrize(
    ("episode_count", "bound_name"), [(300, "enclosing diamond"), (60_000, "closed form")]
)
def test_certificate_avoids_corner_enumeration_in_high_dimension(episode_count, bound_name):
    rng = np.random.default_rng(0)
    model = build_gridworld(horizon=4, features=rng.normal(size=(25, 4, 12)))
    theta = rng.normal(size=12) / 30
    fit = fastirl.fit(model, model.solve(theta).simulate(episode_count, seed=0))
    assert set(fit.certificate().bounds) - {"rarest episode"} == {bound_name}
    assert fastirl.compare(model, theta, fit).kl < fit.certificate().excess_kl < np.inf


@pytest.mark.parametrize("estimator", ["likelihood", "Min-Max"])
def test_certificate_is_tighter_than_theoretical_bound(estimator):
    problem = build_gridworld_problem()
    model, expert = problem.model, problem.expert
    fits = [
        problem.fit_estimator(theory.simulate(model, expert, 10_000, seed=seed), estimator)
        for seed in range(20)
    ]
    true_excess_kl = np.array([problem.compute_excess_kl(fit) for fit in fits])
    bounds = np.array([fit.certificate().excess_kl for fit in fits])
    theoretical_bounds = theory.finite_sample_bounds(model, expert, episodes=10_000, radius=RADIUS)
    assert (true_excess_kl < bounds).all()
    assert np.median(bounds) < min(
        25 * true_excess_kl.mean(), theoretical_bounds.any_size.excess_kl / 1000
    )


def test_reference_theta_is_independent_of_certification_split():
    model = build_gridworld()
    data, other_data = (model.solve(TRUE_THETA).simulate(200, seed=seed) for seed in (0, 1))
    before = build_confidence_box(fastirl.fit(model, data))
    is_replaced = np.isin(np.arange(200), before.certification_indices)[:, None]
    mixed_data = fastirl.Demonstrations(
        np.where(is_replaced, other_data.states, data.states),
        np.where(is_replaced, other_data.actions, data.actions),
    )
    after = build_confidence_box(fastirl.fit(model, mixed_data))
    assert len(after.certification_indices) == 160
    assert_allclose(after.reference_theta, before.reference_theta, 1e-7)
    assert_allclose(after.axes, before.axes, 1e-7)


def test_certificate_is_invariant_to_scale_offset_and_redundant_features():
    (transitions, features), data = make_corridor_arrays(), simulate_corridor_episodes(500, 5)
    variants = (
        features,
        features | {"position": 1e4 * features["position"], "middle": features["middle"] + 1e3},
        features | {"constant": np.ones(5), "twin": features["right"]},
    )
    models = (
        fastirl.Tabular(transitions, variant, horizon=5, start=UNIFORM_START)
        for variant in variants
    )
    bounds = [fastirl.fit(model, data).certificate().excess_kl for model in models]
    assert bounds == pytest.approx([bounds[0]] * 3, rel=2e-3)


def test_certificate_increases_with_confidence_and_reports_radius():
    fit = fastirl.fit(build_gridworld(), build_gridworld().solve(TRUE_THETA).simulate(500, seed=0))
    certificate = fit.certificate()
    assert fit.certificate(0.5).excess_kl < certificate.excess_kl < fit.certificate(0.999).excess_kl
    assert_allclose(certificate.radius, 10 * np.linalg.norm(fit.theta))
    assert f"norm {certificate.radius:.4g} or less" in " ".join(str(certificate).split())


def fit_corridor(data=None, **options):
    model = make_corridor_model(**{"horizon": 5} | options)
    return fastirl.fit(model, data or simulate_corridor_episodes(200, 5))


@pytest.mark.parametrize(
    ("options", "failure"),
    [
        ({"data": simulate_corridor_episodes(200, 4)}, "censored"),
        ({"data": simulate_corridor_episodes(200, 4, first_step=1)}, "censored"),
        ({"data": simulate_corridor_episodes(200, 5, weights=np.full(200, 2))}, "weighted"),
        (
            {"data": simulate_corridor_episodes(200, 5, clusters=np.arange(200) // 2)},
            "not independent",
        ),
        ({"start": None}, "start is unknown"),
        ({"horizon": None, "discount": 0.9}, "no horizon"),
    ],
)
def test_certificate_reports_failed_assumption_and_asymptotic_estimate(options, failure):
    certificate = fit_corridor(**options).certificate()
    (message,) = certificate.failures
    assert failure in message and certificate.excess_kl == np.inf
    assert 0 < certificate.asymptotic_estimate < 0.2
    assert "asymptotic estimate, which is no guarantee" in str(certificate)


def test_certificate_reports_estimated_transitions():
    data = simulate_corridor_episodes(300, 5)
    model = fastirl.Tabular.from_demonstrations(
        data, make_corridor_arrays()[1], horizon=5, start=UNIFORM_START
    )
    assert fastirl.fit(model, data).certificate().failures == (
        "the transitions are estimated, not known",
    )


def test_certificate_treats_terminated_episode_without_final_state_as_complete():
    model = make_waiting_model(horizon=6, start=[1, 0])
    data = make_waiting_episodes(0, 1, 3, 2, 0, 1)
    without_final_states = fastirl.Demonstrations(
        [states[:-1] for states in data.states], data.actions
    )
    expected = fastirl.fit(model, data).certificate().excess_kl
    assert_allclose(fastirl.fit(model, without_final_states).certificate().excess_kl, expected)
    assert expected < np.inf
    censored = fastirl.Demonstrations([*data.states, [0, 0]], [*data.actions, [0, 0]])
    assert "(1 of 7, such as episode 6)" in fastirl.fit(model, censored).certificate().failures[0]


def test_asymptotic_estimate_matches_chi_squared_quantile():
    fit = fastirl.fit(build_gridworld(), build_gridworld().solve(TRUE_THETA).simulate(5000, seed=0))
    assert fit.certificate().asymptotic_estimate == pytest.approx(9.4877 / 10_000, rel=0.05)


@pytest.mark.parametrize("options", [{"confidence": 1}, {"confidence": 95}, {"radius": 0}])
def test_certificate_rejects_invalid_options(options):
    with assert_input_error(*options):
        fit_corridor().certificate(**options)


@pytest.mark.parametrize(
    ("slip", "start", "failure"),
    [(0.2, UNIFORM_START, "first"), (0.2, np.eye(5)[4], "first"), (0.3, np.eye(5)[0], "next")],
)
def test_certificate_is_infinite_when_data_contradict_dynamics(slip, start, failure):
    true_model = make_corridor_model(horizon=3, start=np.eye(5)[0])
    data = true_model.solve([0.8, -0.6, -0.3]).simulate(2000, seed=0)
    assert not fastirl.fit(true_model, data).certificate().failures
    model = fastirl.Tabular(*make_corridor_arrays(slip=slip), horizon=3, start=start)
    certificate = fastirl.fit(model, data).certificate()
    assert f"the {failure} states contradict" in " ".join(certificate.failures)
    assert certificate.excess_kl == np.inf and np.isnan(certificate.asymptotic_estimate)


@pytest.mark.parametrize(("trial_count", "probability"), [(10, 0.001), (40, 0.5), (1000, 0.1)])
def test_multinomial_test_type_i_error_is_at_most_one_in_a_million(trial_count, probability):
    success_counts, probabilities = (
        np.arange(trial_count + 1),
        np.array([probability, 1 - probability]),
    )
    is_rejected = [
        is_multinomial_rejected(
            OutcomeCounts(
                np.zeros(2, int),
                np.array([success_count, trial_count - success_count]),
                probabilities,
            )
        )
        for success_count in success_counts
    ]
    assert 0 < binom.pmf(success_counts, trial_count, probability) @ is_rejected <= 1e-6


def test_certificate_treats_terminal_start_as_complete_episode():
    model = make_corridor_model(horizon=5, terminal=[4], start=[0.1, 0.1, 0, 0, 0.8])
    theta = [0.8, -0.6, -0.3]
    fit = fastirl.fit(model, model.solve(theta).simulate(2000, seed=0))
    assert fastirl.compare(model, theta, fit).kl < fit.certificate().excess_kl < 0.02


def test_certificate_is_capped_by_largest_negative_log_likelihood():
    model = make_one_step_model(np.eye(3)[None, :, 1:], start=[1])
    fit = fastirl.fit(model, make_one_step_episodes([0] * 6, [0, 0, 0, 1, 1, 2]))
    assert_allclose(fit.certificate().excess_kl, np.log(6), 1e-6)
