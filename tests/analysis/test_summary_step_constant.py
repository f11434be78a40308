"""The fit with a constant per step, which the summary shows if the data reject its omission."""

import numpy as np
from numpy.testing import assert_allclose

import fastirl

FEATURES = {"x": [[1, 0], [2, 0.5], [0, 0]], "constant": np.ones(3)}


def fit_features(names, true_constant):
    def make_model(selected_names):
        features = {name: FEATURES[name] for name in selected_names}
        successors = [[1, 2], [0, 2], [2, 2]]
        return fastirl.Tabular(successors, features, terminal=[2], horizon=6, start=[1, 0, 0])

    data = make_model(FEATURES).solve([0.3, true_constant]).simulate(500, seed=0)
    return fastirl.fit(make_model(names), data)


def test_summary_shows_refit_if_step_constant_is_significant():
    fit, extended = fit_features(["x"], -1), fit_features(FEATURES, -1)
    header, feature_row, constant_row = next(
        block.splitlines() for block in fit.summary().split("\n\n") if "as fitted" in block
    )
    assert "with constant" in header
    expected = [fit.theta["x"], fit.se["x"], extended.theta["x"], extended.se["x"]]
    assert_allclose([*map(float, feature_row.split()[1:])], expected, atol=1e-4)
    assert constant_row.split()[:4] == ["constant", "-", "-", f"{extended.theta['constant']:.4f}"]
    assert f"{extended.log_likelihood:.3f}" in fit.summary()
    assert ">with constant</th>" in fit._repr_html_()


def test_summary_omits_refit_if_step_constant_is_not_significant():
    summary = " ".join(fit_features(["x"], 0).summary().split())
    assert "it is not significant" in summary
    assert "with constant" not in summary
