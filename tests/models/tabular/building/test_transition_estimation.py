"""Transitions estimated from the demonstrations."""

import numpy as np
import pandas as pd
import pytest
from estimated_models import TRANSITION_EXPRESSION, get_transitions, simulate_two_state_episodes
from pytest import approx
from round_trip import assert_round_trip

import fastirl
from fastirl import Demonstrations, InputError, Tabular, datasets
from fastirl.base.error_sources import reestimate_dynamics
from fastirl.data.grouping import group_by_cluster, group_by_decision

BUS_OPTIONS = {
    "features": {"RC": "-decision", "theta11": "-0.001 * state * (1 - decision)"},
    "episode": "bus",
    "step": "month",
    "action": "decision",
    "structure": {0: "increment", 1: "reset"},
    "states": range(90),
    "discount": 0.9999,
}
THETA = np.array([0.4, -0.3, 0.2])
NEXT_STATE_FEATURES = {
    "product": "state * action",
    "high": "state > 1",
    "successor": "(next_state - action) ** 2 / 4",
}
# Maps a case name to (model options, transition estimation options).
CASES = {
    "pooled": ({"horizon": 4}, {}),
    "by step": ({"horizon": 3, "discount": 0.8, "temperature": 2.0}, {"by_step": True}),
    "stationary": ({"discount": 0.9, "temperature": 0.7}, {}),
    "nearly undiscounted": ({"discount": 0.9999}, {}),
    "terminal": ({"discount": 0.9, "terminal": [3]}, {}),
    "terminal with horizon": ({"horizon": 6, "terminal": [3], "start": [0.5, 0.3, 0.2, 0]}, {}),
    "structured": ({"discount": 0.9}, {"structure": {1: "reset"}}),
    "structured by step": ({"horizon": 3}, {"structure": {0: "reset"}, "by_step": True}),
}


def build_bus_model(**options):
    return Tabular.from_demonstrations(datasets.folder("bus") / "bus.csv", **BUS_OPTIONS | options)


def simulate_sample(episode_count=200, seed=0, **options):
    """Return random features, and episodes of at most four steps under random transitions."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(4, 2, 3))
    options = {"start": [0.5, 0.3, 0.2, 0]} | options
    true_model = Tabular(0.1 + 0.6 * rng.dirichlet(np.full(4, 0.3), (4, 2)), features, **options)
    steps = 4 if true_model.horizon is None or true_model.horizon > 4 else None
    return features, true_model.solve(THETA).simulate(episode_count, seed=seed, steps=steps)


@pytest.mark.parametrize("method", ["mle", "minmax"])
@pytest.mark.parametrize("uses_next_state", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_score_matches_finite_difference_in_episode_weight(case, uses_next_state, method):
    model_options, estimation_options = CASES[case]
    features, data = simulate_sample(**model_options)
    if case == "by step":  # every state must be observed at every step
        features, data = simulate_sample(**model_options, start=[0.25] * 4)

    def evaluate_loss(weights):
        reweighted = data.with_weights(weights)
        model = Tabular.from_demonstrations(
            reweighted,
            NEXT_STATE_FEATURES if uses_next_state else features,
            **model_options,
            **estimation_options,
        )
        return model.build_loss(reweighted, method).evaluate(THETA)

    evaluation = evaluate_loss(data.weights)
    scores = evaluation.compute_scores(group_by_cluster(data).groups, with_information=False)[0]
    for direction in np.random.default_rng(1).normal(size=(2, len(data))):
        derivative = (
            evaluate_loss(1 + 1e-5 * direction).gradient
            - evaluate_loss(1 - 1e-5 * direction).gradient
        ) / 2e-5
        assert direction @ scores == approx(-derivative, rel=1e-5, abs=1e-5)
    fixed_transition_scores = evaluation.fix_first_stage().compute_scores(
        group_by_cluster(data).groups, with_information=False
    )[0]
    assert np.abs(scores - fixed_transition_scores).max() > 1e-3
    decision_scores = evaluation.compute_scores(
        group_by_decision(data).groups, with_information=False
    )[0]
    assert np.add.reduceat(decision_scores, data.action_sequences.offsets[:-1]) == approx(scores)


def test_free_transitions_are_weighted_frequencies():
    data = Demonstrations(
        [[0, 0, 1, 0], [0, 1, 1, 0], [0, 0]], [[0, 0, 1], [0, 0, 1], [1]], weights=[1, 3, 1]
    )
    model = Tabular.from_demonstrations(data, np.eye(2), discount=0.5)
    assert get_transitions(model) == approx(np.array([[[0.2, 0.8], [1, 0]], [[0, 1], [1, 0]]]))


@pytest.mark.parametrize("feature_form", ["expression", "array"])
def test_reestimate_dynamics_matches_rebuilding(feature_form):
    features, data = simulate_sample(horizon=4)
    options = (
        {"features": NEXT_STATE_FEATURES}
        if feature_form == "expression"
        else {"features": features[:, 0], "on_arrival": [1]}
    )
    reweighted = data.with_weights(np.random.default_rng(0).poisson(1, len(data)))
    actual = reestimate_dynamics(
        Tabular.from_demonstrations(data, horizon=4, **options), reweighted
    )
    expected = Tabular.from_demonstrations(reweighted, horizon=4, **options)
    assert actual.solve(THETA).values == approx(expected.solve(THETA).values)


def test_bootstrap_reestimates_transitions():
    features, data = simulate_sample(2000, horizon=4)
    model = Tabular.from_demonstrations(data, features[:, 0] * 4, horizon=4, actions=2)
    known_model = Tabular(get_transitions(model), features[:, 0] * 4, horizon=4)
    default_errors = fastirl.fit(model, data, method="minmax").se.to_numpy()
    bootstrap_errors = fastirl.fit(model, data, method="minmax", errors="bootstrap", draws=300).se
    assert bootstrap_errors.to_numpy() == approx(default_errors, rel=0.2)
    assert fastirl.fit(known_model, data, method="minmax").se.max() > 1.5 * default_errors.max()


def test_transitions_from_independent_sample_add_variance():
    features, small_sample = simulate_sample(100, horizon=4)
    _, large_sample = simulate_sample(20_000, horizon=4)
    model = Tabular.from_demonstrations(small_sample, features, horizon=4)
    known_fit = fastirl.fit(Tabular(get_transitions(model), features, horizon=4), large_sample)
    rng, thetas = np.random.default_rng(0), []
    for weights in rng.multinomial(100, np.full(100, 0.01), 100):
        resampled = reestimate_dynamics(model, small_sample.with_weights(weights))
        thetas.append(fastirl.fit(resampled, large_sample).theta)
    expected = np.sqrt(known_fit.se**2 + np.var(thetas, axis=0)).to_numpy()
    assert expected.max() > 1.5 * known_fit.se.max()
    assert fastirl.fit(model, large_sample).se.to_numpy() == approx(expected, rel=0.25)


@pytest.mark.parametrize(("groups", "discount"), datasets.TABLE_IX)
def test_bus_file_reproduces_table_ix(groups, discount):
    where = f"group in {list(groups)} and month > 0"
    model = build_bus_model(where=where, increment="increment", discount=discount)
    fit = fastirl.fit(model, model.demonstrations, errors="bhhh")
    assert fit.theta.to_dict() == approx(datasets.TABLE_IX[groups, discount].theta, abs=1e-3)
    expected = fastirl.fit(*datasets.bus(groups, discount), errors="bhhh")
    assert fit.se.tolist() == approx(expected.se.tolist(), rel=1e-6)


def test_increments_are_inferred_from_states():
    model = build_bus_model(where="group == 4", shared=True)
    assert get_transitions(model)[[0, 40], [0, 1], :3] * 4292 == approx(
        np.array([[1715, 2522, 55]] * 2)
    )
    unshared_model = build_bus_model(where="group == 4")
    assert get_transitions(unshared_model)[40, 1, 0] == 1
    assert get_transitions(unshared_model)[89, 0, 89] == approx(1)


def test_increment_from_maximum_state_is_uninformative():
    data = Demonstrations([[0, 1, 3, 3, 3, 3, 0]], [[0, 0, 0, 0, 0, 1]])
    structure = {0: "increment", 1: "reset"}
    model = Tabular.from_demonstrations(data, "action", structure=structure, discount=0.9)
    assert get_transitions(model)[0, 0] == approx([0, 0.5, 0.5, 0])


def test_structure_applies_to_first_binned_column():
    features = {"RC": "-decision", "theta11": "-0.001 * mileage * (1 - decision)"}
    options = {"where": "group > 2 and month > 0", "increment": "increment"}
    multicolumn_model = build_bus_model(
        features=features,
        state=["mileage", "group"],
        bins={"mileage": 5000},
        by=[],
        states=[(level, group) for level in range(90) for group in (3, 4)],
        **options,
    )
    fits = [
        fastirl.fit(model, model.demonstrations)
        for model in (multicolumn_model, build_bus_model(**options))
    ]
    assert fits[0].theta.tolist() == approx(fits[1].theta.tolist())
    assert fits[0].se.tolist() == approx(fits[1].se.tolist())


def test_summary_reports_whether_errors_include_first_stage():
    model = build_bus_model(where="group == 4 and month > 0", increment="increment")

    def format_summary(errors):
        return " ".join(fastirl.fit(model, model.demonstrations, errors=errors).summary().split())

    assert model.estimated and not datasets.bus()[0].estimated
    assert "estimated from 4,292 observations" in format_summary("robust")
    assert "include the uncertainty" in format_summary(
        "robust"
    ) and "as known" not in format_summary("robust")
    assert "leave out" in format_summary("bhhh")


@pytest.mark.parametrize("case", ["pooled", "structured by step", "terminal"])
def test_estimated_model_round_trips(case, tmp_path):
    model_options, estimation_options = CASES[case]
    model = Tabular.from_demonstrations(
        simulate_sample(**model_options)[1],
        NEXT_STATE_FEATURES,
        **model_options,
        **estimation_options,
    )
    fit = fastirl.fit(model, model.demonstrations)
    assert_round_trip(fit, tmp_path)
    fit.save(tmp_path / "resaved.fit")
    loaded = fastirl.load(tmp_path / "resaved.fit")
    assert loaded.model.estimated
    assert fastirl.fit(loaded.model, loaded.demonstrations).se.tolist() == approx(fit.se.tolist())


def test_unseen_pairs_are_rejected_without_unseen_option():
    with pytest.raises(InputError, match=r"reach state 0, action 1, but .* never show"):
        build_bus_model(where="group == 4", structure=None)
    model = build_bus_model(where="group == 4", structure=None, unseen="stay")
    assert get_transitions(model)[0, 1, 0] == get_transitions(model)[89, 0, 89] == 1
    assert "unseen pairs" in model.estimation_note


def test_unseen_pair_is_rejected_only_if_reachable():
    data = Demonstrations([[0, 0, 1], [0, 1, 1]], [[0, 1, 0], [1, 1, 0]])
    with pytest.raises(InputError, match="state 1, action 0"):
        Tabular.from_demonstrations(data, np.eye(3), horizon=3)
    short_data = Demonstrations([[0, 0], [0, 1]], [[0, 1], [1, 0]])
    model = Tabular.from_demonstrations(short_data, np.eye(3), horizon=2)
    with pytest.raises(InputError, match="state 2, action 0"):
        fastirl.fit(model, Demonstrations([[2]], [[0]]))
    with pytest.raises(InputError, match="state 2, action 0"):
        model.changed(start={2: 1})


def test_score_accepts_unobserved_transition():
    data = Demonstrations([[0, 0, 1, 1, 0, 0]], [[0, 1, 0, 1, 0]])
    fit = fastirl.fit(Tabular.from_demonstrations(data, "action", discount=0.5), data)
    assert fit.score(Demonstrations([[0, 1]], [[0]])) == approx(np.log(0.6))


def test_unrecorded_terminations_are_rejected():
    data = Demonstrations([[0, 0, 1], [0, 0]], [[0, 1], [0, 1]])
    with pytest.raises(InputError, match="episode 1, step 1, the last action may or may not"):
        Tabular.from_demonstrations(data, "action", terminal=[1], discount=0.9)
    with pytest.raises(InputError, match=r"state 1, action 0.*`terminal`"):
        Tabular.from_demonstrations(data, "action", discount=0.9)


def test_feature_table_is_matched_by_label():
    rows = {
        "episode": [1] * 6,
        "step": range(6),
        "state": list("abbaab"),
        "action": [0, 0, 1, 1, 0, 0],
    }
    table = pd.DataFrame({"state": ["b", "c", "a"], "x": [1.0, 5.0, 0.0]})
    model = Tabular.from_demonstrations(rows, table, discount=0.5)
    array_model = Tabular.from_demonstrations(
        rows, {"x": [0, 1, 5]}, states=list("abc"), discount=0.5
    )
    assert model.solve([1]).values == approx(array_model.solve([1]).values)
    with pytest.raises(InputError, match="List them in `states`"):
        Tabular.from_demonstrations(rows, {"x": [0, 1, 5]}, discount=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": {2: "reset"}}, "structure names the action 2"),
        ({"structure": {0: "add"}}, "must be one of"),
        ({"structure": None, "increment": "increment"}, "need a `structure`"),
        ({"increment": "group"}, "probability 0"),
        ({"by_step": True}, "needs a horizon"),
        ({"states": range(70)}, "which the model does not have"),
        ({"states": [*range(80), 85]}, "skips some values"),
        ({"offset": "next_state"}, "offset depends on the next state"),
    ],
)
def test_from_demonstrations_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        build_bus_model(**options)


def test_oversized_increment_model_is_rejected_before_allocation():
    with pytest.raises(InputError, match="coarser with `bins`"):
        build_bus_model(features="decision", state="odometer", states=None, increment="mileage")


@pytest.mark.parametrize(
    ("method", "state_count", "uses_independent_sample"),
    [("mle", 3, False), ("minmax", 3, False), ("mle", 3, True), ("mle", 9, False)],
)
def test_prediction_errors_include_first_stage(method, state_count, uses_independent_sample):
    """The reference differentiates each output in each episode weight, through both stages."""
    rng = np.random.default_rng(1)
    features = {"x": rng.normal(size=state_count), "y": "action"}
    options = {"discount": 0.8, "start": np.full(state_count, 1 / state_count)}
    transitions = rng.dirichlet(np.ones(state_count), (2, state_count))
    expert = Tabular.from_mdptoolbox(transitions, features, **options).solve([2.0, 0.3])
    data, independent_data = (expert.simulate(40, seed=seed, steps=60) for seed in (0, 1))
    model = Tabular.from_demonstrations(data, features, **options)
    fit_data, bonus = independent_data if uses_independent_sample else data, {(..., 1): 0.5}

    def compute_outputs(transition_weights, weights):
        reestimated = reestimate_dynamics(model, data.with_weights(transition_weights))
        theta = fastirl.fit(reestimated, fit_data.with_weights(weights), method=method).theta
        before, after = reestimated.solve(theta), reestimated.changed(bonus=bonus).solve(theta)
        return np.array([*before.policy[:, 1], after.objective, after.objective - before.objective])

    ones, steps = np.ones(40), 1 + 1e-3 * np.eye(40)
    weight_pairs = [(step, step) for step in steps]
    if uses_independent_sample:
        weight_pairs = [(step, ones) for step in steps] + [(ones, step) for step in steps]
    baseline = compute_outputs(ones, ones)
    expected = (
        np.linalg.norm([compute_outputs(*pair) - baseline for pair in weight_pairs], axis=0) / 1e-3
    )

    fit = fastirl.fit(model, fit_data, method=method, errors="sandwich")
    counterfactual = fit.counterfactual(bonus=bonus)
    actual = [*fit.predict().query("action == 1")["se"], *counterfactual.welfare["se"][1:]]
    # Both cases are approximate: an independent sample's transitions are treated as independent
    # observations, and state_count=9 uses random projections.
    assert actual == approx(
        expected, rel=0.25 if uses_independent_sample or state_count == 9 else 0.01
    )
    assert "and the estimated transitions" in " ".join(counterfactual.summary().split())
    simulated_change = fit.counterfactual(bonus=bonus, draws=200).welfare.loc["change"]
    assert simulated_change["upper"] - simulated_change["lower"] == approx(
        3.92 * actual[-1], rel=0.3
    )
    identical_model = Tabular.from_demonstrations(data, features, **options)
    assert fit.counterfactual(model=identical_model).welfare.loc["change", "se"] == approx(
        0, abs=1e-6
    )


def test_held_out_episodes_contribute_first_stage_variance():
    """The reference differentiates theta in each episode weight, through both stages."""
    data = simulate_two_state_episodes(40)
    model = Tabular.from_demonstrations(data, TRANSITION_EXPRESSION, discount=0.9)
    training_data = data.with_weights(np.arange(40) >= 10)
    fit = fastirl.fit(model, training_data, errors="sandwich")

    def estimate_theta(weight_change):
        reestimated = reestimate_dynamics(model, data.with_weights(1 + weight_change))
        return fastirl.fit(
            reestimated, data.with_weights(training_data.weights * (1 + weight_change))
        ).theta["x"]

    derivatives = [
        (estimate_theta(step) - estimate_theta(-step)) / 0.02 for step in 0.01 * np.eye(40)
    ]
    assert fit.se["x"] == approx(np.linalg.norm(derivatives), rel=0.03)
