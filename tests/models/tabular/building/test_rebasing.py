"""A fit's coefficients keep their basis in other models, in pools and in saved files."""

import pickle

import numpy as np
import pandas as pd
import pytest
from locations import EXTERNAL_DATA_DIRECTORY
from numpy.testing import assert_allclose
from round_trip import assert_round_trip, rewrite_archive
from scipy.special import softmax

import fastirl
from fastirl import Demonstrations, InputError, Pooled, Tabular

SWISSMETRO_PATH = EXTERNAL_DATA_DIRECTORY / "swissmetro" / "swissmetro.dat"

# Each data-dependent transform spans the same rewards as the plain terms paired with it.
parametrize_transforms = pytest.mark.parametrize(
    ("transform", "plain_terms"),
    [
        ("scale(state)", "state"),
        ("poly(state, 2)", "(state + I(state**2))"),
        ("scale(next_state)", "next_state"),
    ],
)
parametrize_terms = pytest.mark.parametrize(
    "term",
    [
        "scale(state)",
        "center(state)",
        "standardize(state)",
        "poly(state, 3)",
        "bs(state, df=4)",
        "cr(state, df=3)",
        "cs(state, df=3, constraints='center')",
        "cc(state, df=3)",
        "C(state // 4)",
        "C(state // 4, contr.sum)",
        "C(state // 4, contr.poly)",
        "C(state // 4 / 2)",
        "hashed(state // 4 / 2, 3)",
        "I(scale(state) * scale(state))",
        "I(state - state.mean())",
        "I(state / np.max(state))",
        "C(state > np.median(state))",
    ],
)


def build_bus_model(term, state_count, groups="group == 4"):
    return Tabular.from_demonstrations(
        fastirl.datasets.folder("bus") / "bus.csv",
        f"decision + {term}:I(1 - decision)",
        where=f"{groups} and month > 0",
        increment="increment",
        states=range(state_count),
        episode="bus",
        step="month",
        action="decision",
        structure={0: "increment", 1: "reset"},
        discount=0.9999,
    )


def build_choice_model(actions, formula="C(action)"):
    return Tabular.from_rule("state", formula, actions=actions, start=0, horizon=1)


def fit_choice_model(actions=(1, 2, 3), formula="C(action)"):
    data = Demonstrations([[0]] * 3, [[action] for action in actions], weights=[100, 600, 300])
    return fastirl.fit(build_choice_model(actions, formula), data)


def build_static_model(term, states):
    formula = f"action + action:{term}"
    return Tabular.from_rule("state", formula, actions=2, states=states, start=states[0], horizon=1)


def build_static_data(states):
    pairs = [(state, action) for state in states for action in (0, 1)]
    counts = [10 + action * (state * 7 % 11) for state, action in pairs]
    return Demonstrations(*np.array(pairs).T[..., None], weights=counts)


def fit_static_model(term):
    return fastirl.fit(build_static_model(term, range(12)), build_static_data(range(12)))


def load_without_basis(fit, directory):
    """Save and load `fit` without the `basis` keys, which format version 1 lacks."""

    def remove_basis(value):
        if isinstance(value, dict):
            value.pop("basis", None)
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                remove_basis(item)

    fit.save(directory / "new.fit")
    paths = directory / "new.fit", directory / "old.fit"
    return fastirl.load(rewrite_archive(*paths, lambda document, *_: remove_basis(document)))


@parametrize_transforms
def test_counterfactual_model_uses_the_fitted_basis(transform, plain_terms):
    def predict_replacement(term):
        model = build_bus_model(term, 90)
        fit = fastirl.fit(model, model.demonstrations)
        policy = fit.counterfactual(model=build_bus_model(term, 150)).policy
        return policy.query("state == 40 and action == 1").iloc[0]

    actual, expected = predict_replacement(transform), predict_replacement(plain_terms)
    assert actual["after"] == pytest.approx(expected["after"], rel=1e-3)
    # With estimated transitions, an error comes from forward differences, accurate to about 1%.
    assert actual["after_se"] == pytest.approx(expected["after_se"], rel=1e-2)


@parametrize_transforms
def test_pooled_models_share_one_basis(transform, plain_terms):
    def fit_pooled_models(term):
        models = [build_bus_model(term, 60, "group <= 3"), build_bus_model(term, 90)]
        return fastirl.fit(Pooled(models), [model.demonstrations for model in models])

    expected = fit_pooled_models(plain_terms).log_likelihood
    assert fit_pooled_models(transform).log_likelihood == pytest.approx(expected, abs=1e-3)


@parametrize_terms
def test_fitted_basis_gives_the_fitted_policy_on_a_subset_of_states(term, tmp_path):
    fit, other_model = fit_static_model(term), build_static_model(term, range(5, 11))
    expected = fit.solution.policy[:, 5:11]
    loaded = assert_round_trip(fit, tmp_path)
    for source in (fit, loaded, load_without_basis(fit, tmp_path)):
        assert_allclose(source.counterfactual(model=other_model).solution.policy, expected)
        assert_allclose(other_model.solve(source.theta).policy, expected)
    assert_allclose(other_model.solve(fit.theta.to_dict()).policy, expected)
    assert_allclose(other_model.solve(pickle.loads(pickle.dumps(1 * fit.theta))).policy, expected)


@parametrize_terms
def test_pooled_basis_matches_concatenated_rows(term, tmp_path):
    state_ranges = range(5), range(5, 12)
    pool = Pooled([build_static_model(term, states) for states in state_ranges])
    fit, expected = (
        fastirl.fit(pool, [*map(build_static_data, state_ranges)]),
        fit_static_model(term),
    )
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert_allclose(fit.solution[1].policy, expected.solution.policy[:, 5:], atol=1e-5)
    other_model = Pooled([build_static_model(term, states) for states in (range(5), range(5, 9))])
    for source in (fit, assert_round_trip(fit, tmp_path)):
        policy = source.counterfactual(model=other_model).solution[1].policy
        assert_allclose(policy, fit.solution[1].policy[:, :4])


def test_pooled_model_with_one_level_gets_its_contrast():
    def build_model(group):
        return Tabular.from_rule(
            "state", "action + action:state", actions=2, start=group, horizon=1
        )

    data = [
        Demonstrations([[group]] * 2, [[0], [1]], weights=[10, count])
        for group, count in (("north", 20), ("south", 60))
    ]
    fit = fastirl.fit(Pooled([build_model("north"), build_model("south")]), data)
    expected = {"action": np.log(2), "action:state[T.south]": np.log(3)}
    assert fit.theta.to_dict() == pytest.approx(expected, abs=1e-5)


def test_pooled_loaded_model_fixes_the_basis(tmp_path):
    fit = fit_static_model("scale(state)")
    for loaded in (assert_round_trip(fit, tmp_path), load_without_basis(fit, tmp_path)):
        pool = Pooled([loaded.model, build_static_model("scale(state)", range(5, 9))])
        assert_allclose(pool.solve(fit.estimate.theta)[1].policy, fit.solution.policy[:, 5:9])


def test_compare_uses_the_fitted_basis():
    divergences = []
    for term in ("scale(state)", "state"):
        other_model = build_static_model(term, range(30)).changed(start=29)
        divergences.append(fastirl.compare(other_model, fit_static_model(term).theta, [0, 0]).kl)
    assert divergences[0] == pytest.approx(divergences[1], rel=1e-4)


@pytest.mark.parametrize(
    ("actions", "formula"),
    [
        ((1, 2, 3), "C(action)"),
        ((1, 2, 3), "C(action, contr.helmert)"),
        ((1, 2, 3), "C(action, contr.treatment(1), levels=[1, 2, 3])"),
        ((0.5, 2, 3), "C(action)"),
        (("bus", "car", "taxi"), "action"),
        (("1st", "2", "3"), "action"),
    ],
)
def test_counterfactual_model_without_the_base_level_keeps_the_contrasts(actions, formula):
    fit = fit_choice_model(actions, formula)
    result = fit.counterfactual(model=build_choice_model(actions[1:], formula))
    assert_allclose(result.solution.policy.ravel(), [2 / 3, 1 / 3], atol=1e-5)


def test_counterfactual_new_level_needs_a_coefficient():
    fit, other_model = fit_choice_model(), build_choice_model([0, 1, 2, 3])
    with pytest.raises(InputError, match=r"'C\(action\)\[T.0\]' was not fitted"):
        fit.counterfactual(model=other_model)
    result = fit.counterfactual(model=other_model, theta={"C(action)[T.0]": np.log(10)})
    assert_allclose(result.solution.policy.ravel(), [0.5, 0.05, 0.3, 0.15], atol=1e-5)


def test_counterfactual_new_level_under_sum_contrasts_is_rejected():
    formula = "C(action, contr.sum)"
    with pytest.raises(InputError, match=r"level 4.*treatment contrasts"):
        fit_choice_model(formula=formula).counterfactual(
            model=build_choice_model([1, 2, 3, 4], formula)
        )


def test_counterfactual_beyond_the_fitted_spline_bounds_is_rejected():
    term = "bs(state, df=3)"
    with pytest.raises(InputError, match="upper_bound"):
        fit_static_model(term).counterfactual(model=build_static_model(term, range(20)))
    policies = [
        fit_static_model(term).counterfactual(model=build_static_model(term, range(20))).solution
        for term in ("bs(state, df=3, lower_bound=0, upper_bound=19)", "poly(state, 3, raw=True)")
    ]
    assert_allclose(policies[0].policy, policies[1].policy, atol=1e-4)


def test_counterfactual_model_lacking_a_fitted_feature_is_rejected():
    fit = fit_choice_model(formula={"two": "action == 2", "three": "action == 3"})
    other_model = build_choice_model([1, 2], {"two": "action == 2"})
    with pytest.raises(InputError, match=r"'three' was fitted.*theta=\{'three': 0\}"):
        fit.counterfactual(model=other_model)
    result = fit.counterfactual(model=other_model, theta={"three": 0})
    assert_allclose(result.solution.policy.ravel(), [1 / 7, 6 / 7], atol=1e-5)


def test_counterfactual_model_without_terminal_states_keeps_fitted_constant():
    options = {"actions": 2, "start": 0, "horizon": 3}
    model = Tabular.from_rule("action", "action", terminal=1, **options)
    fit = fastirl.fit(model, model.solve([0.5, -0.3]).simulate(300, seed=0))
    result = fit.counterfactual(model=Tabular.from_rule("state", "action", **options))
    expected = 3 * (fit.theta["constant"] + np.logaddexp(0, fit.theta["action"]))
    assert result.solution.objective == pytest.approx(expected)


def test_counterfactual_model_without_a_formula_on_another_basis_is_rejected(tmp_path):
    fit, model = fit_static_model("scale(state)"), build_static_model("scale(state)", range(6))
    other_fit = fastirl.fit(model, build_static_data(range(6)))
    change = {"features": {"action": "2 * action"}}
    unrecorded_model = load_without_basis(other_fit, tmp_path).model
    for fixed_basis_model in (
        assert_round_trip(other_fit, tmp_path).model,
        unrecorded_model,
        model.changed(**change),
    ):
        for source in (fit, load_without_basis(fit, tmp_path)):
            with pytest.raises(InputError, match="not on the fitted basis"):
                source.counterfactual(model=fixed_basis_model)
    policy = fit.counterfactual(model=model, **change).solution.policy
    assert_allclose(policy, fit.counterfactual(**change).solution.policy[:, :6])


def test_unrecorded_basis_that_the_formula_does_not_reproduce_is_rejected(tmp_path):
    model = build_static_model("scale(state)", range(6))
    fitted_model = model.adopt_basis(fit_static_model("scale(state)").model.names)
    loaded = load_without_basis(fastirl.fit(fitted_model, build_static_data(range(6))), tmp_path)
    with pytest.raises(InputError, match="saved without the basis"):
        loaded.counterfactual(model=model)


def test_unrecorded_basis_of_the_next_state_is_recovered(tmp_path):
    model, other_model = (build_bus_model("poly(next_state, 2)", count) for count in (90, 150))
    fit = fastirl.fit(model, model.demonstrations)
    policy = other_model.solve(load_without_basis(fit, tmp_path).theta).policy
    assert_allclose(policy, other_model.solve(fit.theta).policy, rtol=1e-6)


def test_load_evaluates_no_formula(tmp_path, monkeypatch):
    fit = fit_static_model("scale(state)")
    monkeypatch.delattr("fastirl.formulas.factors.CompiledFactor.evaluate")
    assert assert_round_trip(fit, tmp_path).model.formula is None


def test_counterfactual_theta_of_another_fit_keeps_its_basis():
    fit = fit_static_model("scale(state)")
    other_fit = fastirl.fit(
        build_static_model("scale(state)", range(6)), build_static_data(range(6))
    )
    policy = fit.counterfactual(theta=other_fit.theta).solution.policy
    assert_allclose(policy[:, :6], other_fit.solution.policy)
    with pytest.raises(InputError, match="all the coefficients of one fit"):
        fit.counterfactual(theta=other_fit.theta.iloc[1:])


@pytest.fixture
def swissmetro():
    if not SWISSMETRO_PATH.exists():
        pytest.skip("the Swissmetro data are not distributed")
    return pd.read_csv(SWISSMETRO_PATH, sep="\t").query("PURPOSE in (1, 3) and CHOICE != 0")


def test_swissmetro_car_share_without_the_train(swissmetro):
    choices = swissmetro.query("CAR_AV == 1")["CHOICE"].to_numpy()[:, None]
    fit = fastirl.fit(build_choice_model([1, 2, 3]), Demonstrations(0 * choices, choices))
    shares = fit.counterfactual(model=build_choice_model([2, 3])).shares
    assert shares.query("action == 3")["after"].item() == pytest.approx(0.344, abs=5e-4)


def test_swissmetro_logit_without_the_train_matches_softmax(swissmetro):
    table = swissmetro
    columns = {
        name: table[[f"{mode}_{name}" for mode in ("TRAIN", "SM", "CAR")]].to_numpy(float)
        for name in ("TT", "CO", "AV")
    }
    columns["CO"][table["GA"] == 1, :2] = 0
    columns["AV"][table["SP"] == 0, ::2] = 0
    rows = np.hstack([np.arange(len(table))[:, None], *columns.values()]).astype(int)
    states = [*map(tuple, rows.tolist())]
    expressions = {name: f"np.choose(action - 1, [{name}1, {name}2, {name}3])" for name in columns}

    def build_model(actions):
        return Tabular.from_rule(
            {},
            f"C(action) + I({expressions['TT']} / 100) + I({expressions['CO']} / 100)",
            state=["row", *(f"{name}{mode}" for name in columns for mode in (1, 2, 3))],
            states=states,
            actions=actions,
            allowed="AV3 if action == 3 else AV2 if action == 2 else AV1",
            horizon=1,
        )

    episodes = pd.DataFrame({"episode": rows[:, 0], "step": 0, "action": table["CHOICE"].values})
    names = [f"column{k}" for k in range(rows.shape[1])]
    episodes[names] = rows
    fit = fastirl.fit(build_model([1, 2, 3]), Demonstrations.from_table(episodes, state=names))
    assert fit.log_likelihood == pytest.approx(-5331.252, abs=1e-3)
    *constants, time, cost = fit.theta
    utilities = constants + (time * columns["TT"] + cost * columns["CO"])[:, 1:] / 100
    expected = softmax(np.where(columns["AV"][:, 1:], utilities, -np.inf), axis=1)[:, 1].mean()
    shares = fit.counterfactual(model=build_model([2, 3])).shares
    assert shares.query("action == 3")["after"].item() == pytest.approx(expected)
