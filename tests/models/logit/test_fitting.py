"""Logit fits, predictions and counterfactuals against direct computation and published results."""

import pickle

import numpy as np
import pandas as pd
import pytest
from locations import EXTERNAL_DATA_DIRECTORY
from logit_models import (
    MODE_FORMULA,
    build_mode_model,
    compute_mode_features,
    compute_mode_probabilities,
    fit_mode_choice,
    make_mode_table,
)
from numpy.testing import assert_allclose

import fastirl
from fastirl import Demonstrations, FitWarning, InputError, Logit

TABLE = make_mode_table()


@pytest.fixture(scope="module")
def fit():
    return fit_mode_choice(TABLE, cluster="person", covariates="income")


def read_reference_row(dataset, label):
    """Return the numbers in the first table row of a data set's SOURCE.md that has this label."""
    path = EXTERNAL_DATA_DIRECTORY / dataset / "SOURCE.md"
    if not path.exists():
        pytest.skip(f"{dataset} is not available")
    row = next(line for line in path.read_text().splitlines() if line.startswith(f"| {label} |"))
    return [float(cell) for cell in row.split("|")[2:] if cell.strip()]


def test_electricity_matches_reference():
    *theta, log_likelihood = read_reference_row("electricity", "logit")
    model = Logit.from_table(
        EXTERNAL_DATA_DIRECTORY / "electricity" / "electricity_long.csv",
        "pf + cl + loc + wk + tod + seas",
        case="chid",
        action="alt",
        cluster="id",
    )
    result = fastirl.fit(model, model.demonstrations, errors="sandwich")
    assert_allclose(result.theta, theta, atol=6e-6)
    assert_allclose(result.se, read_reference_row("electricity", "errors"), atol=6e-6)
    assert_allclose(result.log_likelihood, log_likelihood, atol=6e-5)


def test_swissmetro_matches_reference():
    (log_likelihood,) = read_reference_row("swissmetro", "logit")
    model = Logit.from_wide_table(
        EXTERNAL_DATA_DIRECTORY / "swissmetro" / "swissmetro.dat",
        "C(mode) + I(TT / 100) + I(CO / 100 * ((GA == 0) | (mode == 'car')))",
        action="mode",
        actions={1: "train", 2: "SM", 3: "car"},
        available="AV and (SP != 0 or mode == 'SM')",
        where="PURPOSE in (1, 3) and CHOICE != 0",
    )
    result = fastirl.fit(model, model.demonstrations)
    assert_allclose(result.log_likelihood, log_likelihood, atol=6e-4)


def test_estimate_and_errors_match_direct_computation():
    model = build_mode_model(TABLE, cluster="person")
    result = fastirl.fit(model, model.demonstrations, errors="sandwich")
    features = compute_mode_features(TABLE)
    probabilities = compute_mode_probabilities(TABLE, result.theta).to_numpy()[:, None]
    means = pd.DataFrame(probabilities * features).groupby(TABLE.trip).transform("sum").to_numpy()
    scores = pd.DataFrame(TABLE[["chosen"]].to_numpy() * (features - means))
    scores = scores.groupby(TABLE.person).sum().to_numpy()
    bread = np.linalg.inv((probabilities * (features - means)).T @ (features - means))
    assert_allclose(scores.sum(axis=0), 0, atol=1e-6)
    assert_allclose(result.cov, bread @ scores.T @ scores @ bread, rtol=1e-6, atol=1e-10)
    assert_allclose(result.log_likelihood, np.log(probabilities[TABLE.chosen == 1]).sum())


@pytest.mark.parametrize("formula", ["C(mode) * income + time + cost", f"0 + {MODE_FORMULA}"])
def test_features_that_cancel_by_construction_are_omitted(fit, formula):
    other = fit_mode_choice(TABLE, formula)
    assert other.identification.determined.tolist() == [True] * 6
    assert_allclose(other.log_likelihood, fit.log_likelihood)


def test_case_level_feature_is_named_with_remedy():
    result = fit_mode_choice(TABLE, "time + I(income + 1e9)")
    assert np.isfinite(result.se).tolist() == [True, False]
    assert "C(mode):I(income" in result.summary()


def test_large_offset_and_collinear_feature_keep_estimate(fit):
    formula = f"{MODE_FORMULA} + I(0.1 * time + 0.3 * cost)"
    result = fit_mode_choice(TABLE.assign(time=TABLE.time + 1e6), formula)
    assert result.identification.rank == 6
    assert_allclose(result.log_likelihood, fit.log_likelihood)


def test_many_features_match_direct_hessian():
    table = TABLE.assign(zone=TABLE.trip % 9)
    result = fit_mode_choice(table, "time + C(mode):C(zone)")
    features = result.model.spec.features[:, :19]
    probabilities = result.predict(intervals=False).probability.to_numpy()[:, None]
    means = pd.DataFrame(probabilities * features).groupby(table.trip).transform("sum").to_numpy()
    loss = result.model.build_loss(result.demonstrations, "mle")
    expected = (probabilities * (features - means)).T @ (features - means)
    assert_allclose(loss.evaluate(result.theta.to_numpy()).hessian, expected, atol=1e-10)
    assert result.identification.rank == len(result.theta) == 19


def test_separation_names_feature():
    table = TABLE.assign(coupon=TABLE.chosen * (TABLE.trip < 9))
    with pytest.warns(FitWarning, match="No finite estimate exists for coupon:.*separated"):
        assert fit_mode_choice(table, "time + coupon").status == "unbounded"


def test_frequency_weights_equal_repeated_cases():
    repeated = pd.concat([TABLE, TABLE[TABLE.trip < 100].assign(trip=lambda t: t.trip + 1000)])
    weighted = fit_mode_choice(TABLE.assign(frequency_weight=1 + (TABLE.trip < 100)))
    expected = fit_mode_choice(repeated)
    assert_allclose([weighted.theta, weighted.se], [expected.theta, expected.se], rtol=1e-7)
    shares = (f.counterfactual(columns={"cost": 0}).shares.after for f in (weighted, expected))
    assert_allclose(*shares, rtol=1e-7)


def test_new_cases_are_scored_and_predicted_on_fitted_basis(fit):
    formula = MODE_FORMULA.replace("time", "scale(time)")
    scaled = fit_mode_choice(TABLE, formula)
    # The new cases reuse the fitted labels, and lack the base action.
    new = make_mode_table(60, seed=1)
    new = new[
        (new["mode"] != "bus") & ~new.trip.isin(new.query("chosen == 1 and mode == 'bus'").trip)
    ]
    expected = compute_mode_probabilities(new, fit.theta)
    model = build_mode_model(new, formula)
    assert_allclose(scaled.score(model.demonstrations), np.log(expected[new.chosen == 1]).mean())
    unlabeled = build_mode_model(new.drop(columns="chosen"), formula, chosen=False)
    assert_allclose(scaled.predict(model=unlabeled).probability, expected)
    assert_allclose(unlabeled.solve(scaled.theta).probabilities, expected)


def test_new_action_in_scored_cases_is_rejected_with_row(fit):
    model = build_mode_model(TABLE.replace({"mode": {"train": "tram"}}))
    with pytest.raises(InputError, match=r"row 4 .*C\(mode\)\[T.tram\].*no coefficient"):
        fit.score(model.demonstrations)


@pytest.mark.parametrize(
    "edit", ["cost * 1.5 if mode == 'car' else cost", {"car": "cost * 1.5"}], ids=["text", "dict"]
)
def test_column_edit_matches_edited_table(fit, edit):
    result = fit.counterfactual(columns={"cost": edit, "income": "income + 1"})
    cost = TABLE.cost * np.where(TABLE["mode"] == "car", 1.5, 1)
    edited = TABLE.assign(cost=cost, income=TABLE.income + 1)

    def compute_outcomes(theta):
        odds = pd.Series(np.exp(compute_mode_features(edited) @ theta.to_numpy()))
        shares = compute_mode_probabilities(edited, theta).groupby(edited["mode"]).sum() / 300
        return [*shares, np.log(odds.groupby(edited.trip).sum()).mean()]

    expected, welfare = fit.derived(compute_outcomes), result.welfare.loc["after"]
    assert_allclose([*result.shares.after, welfare.estimate], expected.estimate)
    assert_allclose([*result.shares.after_se, welfare.se], expected.se, rtol=1e-5)


def test_removing_alternative_renormalizes_others(fit):
    shares = fit.counterfactual(available="mode != 'car'").shares
    table = TABLE[TABLE["mode"] != "car"]
    bus, train = compute_mode_probabilities(table, fit.theta).groupby(table["mode"]).sum() / 300
    assert_allclose(shares.after, [bus, 0, train])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"columns": {"cots": 1}}, "nearest is 'cost'"),
        ({"columns": {"cost": "cost * (mode == 'cra')"}}, "never is"),
        ({"columns": {"cost": "log(cost - 5)"}}, "row 0 .*nan"),
        ({"columns": {"cost": {"boat": 1}}}, "not an action"),
        ({"available": "mode == 'train'"}, "no alternative in case 0"),
        ({"discount": 0.5}, "no 'discount' to change"),
    ],
)
def test_invalid_change_is_rejected(fit, changes, message):
    with pytest.raises(InputError, match=message):
        fit.counterfactual(**changes)


def test_simulated_choices_follow_probabilities(fit):
    sample = fit.solution.simulate(40_000, seed=0)
    refit = fastirl.fit(fit.model, sample)
    assert (np.abs(refit.theta - fit.theta) < 3.5 * refit.se).all()
    table = fit.solution.simulate(seed=0).to_table()
    reread = fit_mode_choice(table, case="case")
    assert_allclose(reread.se, fastirl.fit(fit.model, fit.solution.simulate(seed=0)).se)


def test_plain_demonstrations_name_cases_and_actions(fit):
    chosen = TABLE[TABLE.chosen == 1]
    people = Demonstrations(*(chosen[name].to_numpy().reshape(-1, 4) for name in ("trip", "mode")))
    assert_allclose(fastirl.fit(fit.model, people).se, fit.se)
    with pytest.raises(InputError, match="'train' is not available in case 0"):
        fit.score(Demonstrations([[0]], [["train"]]))


def test_pool_shares_one_basis(fit):
    formula = MODE_FORMULA.replace("time", "center(time)")
    models = [build_mode_model(TABLE[(TABLE.trip < 90) == side], formula) for side in (True, False)]
    pooled = fastirl.fit(fastirl.Pooled(models), [model.demonstrations for model in models])
    assert_allclose(pooled.theta, fit.theta, rtol=1e-6)


def test_loaded_fit_scores_new_cases_and_edits_plain_columns(fit, tmp_path):
    fit.save(tmp_path / "modes.fit")
    loaded, new = fastirl.load(tmp_path / "modes.fit"), build_mode_model(make_mode_table(40, 2))
    assert loaded.summary() == fit.summary()
    assert_allclose(loaded.score(new.demonstrations), fit.score(new.demonstrations))
    for other in (loaded, pickle.loads(pickle.dumps(fit))):
        changes = {"columns": {"cost": {"car": "cost + 1"}}, "available": "mode != 'train'"}
        shares = (result.counterfactual(**changes).shares for result in (other, fit))
        pd.testing.assert_frame_equal(*shares)


def test_choices_and_report_cover_all_actions(fit, tmp_path):
    totals = fit.choices(by=())
    assert_allclose(totals.predicted, totals.observed)  # the constants' first-order conditions
    assert_allclose(totals["count"], TABLE.groupby("mode").chosen.sum())
    assert fit.choices(by="income").income.nunique() == TABLE.income.nunique()
    fit.report(tmp_path / "modes.html")
    assert "No calibration plot" not in (tmp_path / "modes.html").read_text()
    assert "cost" in str(fastirl.side_by_side([fit, fit_mode_choice(TABLE, "time")]))


def test_robust_errors_do_not_depend_on_leverage_algorithm():
    # The cases that alone have a coupon have high leverage.
    table = TABLE.assign(coupon=TABLE.trip.isin([1, 2, 3]) * TABLE.cost, n=1 + TABLE.trip % 2)
    options = {"weight": "n", "weight_type": "sampling"}
    errors = [
        fit_mode_choice(table, f"{MODE_FORMULA} + coupon", **options, **cluster).se
        for cluster in ({}, {"cluster": "trip"})
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("fastirl.models.logit.loss.LogitEvaluation.sum_low_leverage_products")
        expected = fit_mode_choice(table, f"{MODE_FORMULA} + coupon", **options).se
    assert_allclose(errors, [expected] * 2, rtol=1e-7)


def test_extreme_coefficients_are_exact_or_rejected():
    model = build_mode_model(TABLE, "time + cost")
    probabilities = model.solve([-1e6, 0]).probabilities
    is_fastest = TABLE.time == TABLE.groupby("trip").time.transform("min")
    assert_allclose(probabilities, is_fastest / is_fastest.groupby(TABLE.trip).transform("sum"))
    with pytest.raises(InputError, match="overflow"):
        model.solve([1.7e308, 0])
