"""Functions of the coefficients, with `Fit.derived`."""

import numpy as np
import pytest
from scipy import stats
from small_models import assert_allclose, assert_input_error

import fastirl


def test_derived_ratio_matches_delta_method_and_fieller_interval(bus_fit):
    def compute_ratio(theta):
        return theta["RC"] / theta["theta11"]

    (a, b), covariance = bus_fit.theta, bus_fit.cov.to_numpy()
    gradient = np.array([1 / b, -a / b**2])
    row = bus_fit.derived({"ratio": compute_ratio}).loc["ratio"]
    expected = [a / b, np.sqrt(gradient @ covariance @ gradient)]
    assert_allclose([row["estimate"], row["se"]], expected, 1e-6)
    form = np.outer([a, b], [a, b]) - stats.t.ppf(0.975, 36) ** 2 * covariance
    fieller_interval = np.sort(np.roots([form[1, 1], -2 * form[0, 1], form[0, 0]]))
    simulated = bus_fit.derived(compute_ratio, draws=20_000)
    assert_allclose(simulated[["lower", "upper"]].iloc[0], fieller_interval, 0.02)
    identity = bus_fit.derived(lambda theta: theta)
    assert_allclose(identity.loc[["RC", "theta11"], ["lower", "upper"]], bus_fit.conf_int())


def test_derived_is_nan_exactly_for_unidentified_functions(rank_deficient_fit):
    table = rank_deficient_fit.derived(
        {
            "odds": lambda theta: np.exp(theta["x0"] - 2 * theta["x1"]),
            "ratio": lambda theta: theta["x0"] / theta["x1"],
            "zero gradient": lambda theta: theta["x2"] ** 2,
            "interaction": lambda theta: theta["x2"] * (2 * theta["x0"] + theta["x1"]),
            "singular": lambda theta: 1 / theta["x2"],
        }
    )
    assert_allclose(table.iloc[0, :2].tolist(), [3, 3 * 1.154701], 1e-5)
    assert table.iloc[1:, :4].isna().all(axis=None)
    assert table["remark"].tolist()[:3] == [
        "",
        "not determined: depends on x0, x1",
        "not determined: depends on x2",
    ]


def test_derived_reports_estimate_without_standard_error():
    model = fastirl.Tabular([[0, 0]], {"a": [[0, 1]]}, horizon=3)
    fit = fastirl.fit(model, fastirl.Demonstrations([[0, 0, 0]], [[0, 1, 1]]), errors="sandwich")
    row = fit.derived(lambda theta: np.exp(theta["a"])).iloc[0]
    assert row.tolist() == [pytest.approx(2), np.inf, -np.inf, np.inf, "no error available"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (3, "Give a function"),
        (lambda theta: theta["rc"], "'rc', but the coefficients are RC, theta11"),
        (lambda theta: np.log(-theta["RC"]), "no finite value"),
        (lambda theta: "high", "real numbers"),
        (lambda theta: None, "returned None"),
    ],
)
def test_derived_rejects_invalid_functions(bus_fit, function, message):
    with assert_input_error(message):
        bus_fit.derived(function)
