import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from model_free_models import build_table, compute_features, simulate_chain
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations, InputError, ModelFree

STATE = ["x", "noise"]


@pytest.fixture(scope="module")
def fit():
    return fastirl.fit(*simulate_chain(hazard=0.3)[:2])


@pytest.fixture(scope="module")
def table(fit):
    return build_table(fit.demonstrations)


def test_policy_and_reward_agree_with_the_tables_and_the_likelihood(fit):
    data = fit.demonstrations
    states = np.vstack([path[:-1] for path in data.states])
    actions = np.concatenate(data.actions)
    probabilities = fastirl.Policy(fit).probabilities(states)
    assert_allclose(probabilities.ravel(), fit.predict().probability)
    assert_allclose(np.log(probabilities[range(len(states)), actions]).sum(), fit.log_likelihood)
    assert_allclose(fastirl.Reward(fit)([5.0, 0.0], 1), fit.theta.sum())
    assert_allclose(fastirl.Reward(fit)(states, 0), fit.rewards().reward[::2])
    assert fastirl.Policy(fit, greedy=True)(states[0]) == probabilities[0].argmax()
    assert_allclose(fit.choices(by=())["predicted"], probabilities.mean(axis=0))


def test_tests_and_scores(fit):
    restriction = {"effort": fit.theta["effort"] + 2 * fit.se["effort"]}
    wald, ratio = fit.wald_test(restriction), fit.likelihood_ratio_test(restriction)
    assert ratio.p_value == pytest.approx(wald.p_value, abs=0.01)
    validation = fit.cross_validate(3)
    assert validation.score == pytest.approx(fit.score(fit.demonstrations), abs=0.02)
    assert validation.score < fit.score(fit.demonstrations)
    assert "level" in str(fastirl.side_by_side({"a": fit, "b": fit}))
    assert "A constant would be" in " ".join(fit.summary().split())


def test_bootstrap_reestimates_the_continuation_values(fit):
    resampled = fastirl.fit(fit.model, fit.demonstrations, errors="bootstrap", draws=40)
    assert_allclose(resampled.se, fit.se, rtol=0.35)


def test_pool_of_two_samples_is_more_precise(fit):
    model, data, _ = simulate_chain(hazard=0.3, seed=1)
    pooled = fastirl.fit(fastirl.Pooled([model, model]), [fit.demonstrations, data])
    other = fastirl.fit(model, data)
    assert_allclose(pooled.se, np.hypot(fit.se, other.se) / 2, rtol=0.25)
    assert (pooled.error_parts["transitions"] > 0).all() and len(pooled.predict())


@pytest.mark.parametrize(
    "features",
    [
        "0 + I(x / 5) + I(action == 'work')",
        {"level": "x / 5", "effort": "action == 'work'"},
    ],
)
def test_text_features_equal_the_function(fit, table, features):
    data = Demonstrations.from_table(table, state=STATE)
    model = ModelFree(features, actions=["rest", "work"], discount=0.9)
    actual = fastirl.fit(model, data)
    assert_allclose(abs(actual.theta - fit.theta.to_numpy()) / fit.se.to_numpy(), 0, atol=1e-6)
    # Columns are matched by name.
    assert_allclose(
        actual.score(Demonstrations.from_table(table, state=STATE[::-1])), actual.score(data)
    )


@pytest.mark.parametrize(
    "formula",
    ["scale(x) + C(action)", "bs(x, df=3) + action", "cr(x / 5, df=3):action + poly(x, 2)"],
)
def test_saved_formula_fit_predicts_and_deploys(table, tmp_path, formula, monkeypatch):
    model = ModelFree.from_demonstrations(table, formula, state=STATE, discount=0.9)
    with warnings.catch_warnings(action="ignore", category=fastirl.FitWarning):
        fit = fastirl.fit(model, model.demonstrations)
    fit.save(tmp_path / "a.fit")
    monkeypatch.delattr("fastirl.formulas.factors.CompiledFactor.evaluate")
    loaded = fastirl.load(tmp_path / "a.fit")
    assert loaded.summary() == fit.summary()
    assert loaded.predict().equals(fit.predict())
    assert_allclose(*(fastirl.Policy(item).probabilities([2.0, 0.3]) for item in (loaded, fit)))
    assert fastirl.Reward(loaded)([2.0, 0.3], "work") == fastirl.Reward(fit)([2.0, 0.3], "work")


def test_table_with_next_states_and_decimal_commas_gives_the_same_episodes(fit, table, tmp_path):
    rows = table.assign(**{f"next_{name}": table[name].shift(-1) for name in STATE})
    rows["terminated"] = rows["terminated"].shift(-1)
    rows = rows.dropna(subset="action").sample(frac=1, random_state=0)
    rows.to_csv(tmp_path / "log.csv", sep=";", decimal=",", index=False)
    options = {"features": compute_features, "state": STATE, "discount": 0.9}
    data = ModelFree.from_demonstrations(
        tmp_path / "log.csv", **options | {"features": "x"}
    ).demonstrations
    assert_allclose(np.vstack(data.states), np.vstack(fit.demonstrations.states))
    assert (data.recorded_terminated == fit.demonstrations.terminated).all()
    with pytest.raises(InputError, match="has a state other than the next_x"):
        ModelFree.from_demonstrations(rows.assign(next_x=-1), **options)


def test_terminal_state_adds_no_category(table):
    model = ModelFree.from_demonstrations(table, "C(x)", state=STATE, discount=0.9)
    assert model.names == ("constant", *(f"C(x)[T.{level}.0]" for level in range(1, 6)))


def test_invalid_terminated_column_is_rejected_by_the_fit(table):
    data = Demonstrations.from_table(table.assign(terminated="maybe"), state=STATE)
    with pytest.raises(InputError, match="terminated is 'maybe'"):
        fastirl.fit(ModelFree("x", actions=["rest", "work"], discount=0.9), data)


def test_policy_is_adjusted_to_the_choices_if_the_values_are_unreliable(tmp_path):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(100, 11, 3))
    actions = 3 * states[:, :-1, 1] + 1 + rng.logistic(size=(100, 10)) > 0
    model = ModelFree(compute_features, actions=[0, 1], discount=0.9)
    fit = fastirl.fit(model, Demonstrations(states, 1 * actions))
    fit.save(tmp_path / "a.fit")
    points = np.array([[0.0, -1.0, 0.0], [1.0, 0.0, 1.0], [0.0, 0.5, -1.0]])
    expected = 1 / (1 + np.exp(-3 * points[:, 1] - 1))
    for item in (fit, fastirl.load(tmp_path / "a.fit", features=compute_features)):
        assert_allclose(fastirl.Policy(item).probabilities(points)[:, 1], expected, atol=0.06)
        assert "a clone" in " ".join(item.summary().split())


def test_pool_rejects_formulas_with_different_scales(table):
    models = [
        ModelFree.from_demonstrations(rows, "scale(x)", state=STATE, discount=0.9)
        for rows in (table, table.assign(x=2 * table["x"]))
    ]
    with pytest.raises(InputError, match=r"scale\(x\) has other parameters"):
        fastirl.Pooled(models)


def test_report_has_the_basis_note(fit, tmp_path):
    pytest.importorskip("matplotlib")
    fit.report(tmp_path / "a.html")
    assert "basis functions per action" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_imitation_flags_give_the_same_fit(fit):
    data = fit.demonstrations
    trajectories = [
        SimpleNamespace(
            obs=path, acts=actions, terminal=True, infos=[{"TimeLimit.truncated": not flag}]
        )
        for path, actions, flag in zip(data.states, data.actions, data.terminated, strict=True)
    ]
    model = ModelFree(compute_features, actions=[0, 1], discount=0.9)
    assert_allclose(
        fastirl.fit(model, Demonstrations.from_imitation(trajectories)).theta, fit.theta
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.counterfactual(theta={"level": 0}), "needs the dynamics"),
        (lambda fit: fit.solution.simulate(3), "no dynamics to simulate"),
        (lambda fit: fit.profile_discount(), "cannot estimate its discount"),
        (
            lambda fit: fastirl.fit(fit.model, fit.demonstrations, estimate_discount=True),
            "discount",
        ),
        (lambda fit: fastirl.fit(fit.model, fit.demonstrations, method="minmax"), "method='mle'"),
        (lambda fit: fastirl.Reward(fit)([0.0, 0.0], 2), "no action 2"),
        (lambda fit: fastirl.Policy(fit)([0.0] * 3), "2 coordinates"),
    ],
)
def test_unsupported_calls_are_rejected(fit, call, message):
    with pytest.raises(InputError, match=message):
        call(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actions": [0, 1, 2]}, "action 2 is never taken"),
        ({"actions": [1, 2]}, "the action 0 is not in `actions`"),
        ({"actions": [0, 1, 1]}, "lists 1 twice"),
        ({"actions": 2}, "List two or more"),
        ({"discount": 1}, "no episode is flagged as terminated"),
        ({"horizon": 3}, "longer than the horizon"),
        ({"basis": "cubic"}, "basis must be"),
        ({"features": "x"}, "columns have no names"),
        ({"features": {"a": "y"}, "state_names": STATE}, "uses 'y'"),
        ({"features": lambda s, a: {"a": s[:, 0] * a}}, r"use actions\[:, 0\]"),
        ({"features": lambda s, a: np.where(a, np.nan, 0)}, "is nan for the state"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    arguments = {"features": compute_features, "actions": [0, 1], "discount": 0.9} | options
    with pytest.raises(InputError, match=message):
        fastirl.fit(ModelFree(**arguments), simulate_chain(20)[1])
