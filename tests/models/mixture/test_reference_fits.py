"""Mixtures of real data, from default settings, against independent NumPy fits."""

import copy
import re

import numpy as np
import pytest
from locations import EXTERNAL_DATA_DIRECTORY
from numpy.testing import assert_allclose

import fastirl
from fastirl import Logit, Mixture

CONSTANTS = ["school", "white", "blue", "military"]


def read_reference_rows(dataset):
    """Return the numbers in each table row of a data set's SOURCE.md, with the row's label."""
    path = EXTERNAL_DATA_DIRECTORY / dataset / "SOURCE.md"
    if not path.exists():
        pytest.skip(f"{dataset} is not available")
    rows = [line.split("|", 2)[1:] for line in path.read_text().splitlines() if line[:2] == "| "]
    return [
        (label.strip(), [*map(float, re.findall(r"-?\d+\.\d+", cells))]) for label, cells in rows
    ]


def find_reference_rows(dataset, label, count):
    rows = read_reference_rows(dataset)
    first = next(index for index, row in enumerate(rows) if row[0].startswith(label))
    return [numbers for _, numbers in rows[first : first + count]]


def test_careers_with_two_types_in_two_constants():
    model, people = fastirl.datasets.careers()
    fit = fastirl.fit(Mixture(model, 2, vary=["white", "blue"]), people, errors="sandwich")
    assert fit.status == "converged"
    assert_allclose(fit.log_likelihood, -12255.3874, atol=6e-5)
    assert_allclose(fit.type_shares, [0.1963, 0.8037], atol=6e-5)
    names = ["white[0]", "white[1]", "stay", "blue[0]", "blue[1]"]
    assert_allclose(fit.theta[names], [-1.30430, 0.11377, 1.90562, 0.07306, 0.31304], atol=3e-5)
    assert_allclose(fit.se[names[:3]], [0.32836, 0.03650, 0.02760], atol=2e-5)
    assert_allclose(fit.local_optima["log_likelihood"][:2], [-12255.39, -12257.31], atol=6e-3)


def test_careers_with_shares_in_initial_schooling():
    model, people = fastirl.datasets.careers()
    years = [int(states[0].split()[0]) for states in people.states]
    people = copy.replace(people, covariates={"years": np.array(years)})
    mixture = Mixture(model, 2, vary=["white", "blue"], shares="I(years >= 10)")
    fit = fastirl.fit(mixture, people)
    assert_allclose(fit.log_likelihood, -12205.7498, atol=6e-5)
    assert_allclose(fit.type_shares, [0.3628, 0.6372], atol=6e-5)
    assert_allclose(fit.theta[["white[0]", "white[1]"]], [0.35470, -0.29643], atol=2e-5)
    assert_allclose(fit.theta.iloc[-2:], [3.13890, -3.02645], atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_careers_reaches_optimum_that_most_starts_miss(seed):
    model, people = fastirl.datasets.careers()
    fit = fastirl.fit(Mixture(model, 2, vary=CONSTANTS), people, seed=seed)
    assert fit.status == "converged"
    assert_allclose(fit.log_likelihood, -11962.7728, atol=6e-5)
    assert_allclose(fit.type_shares, [0.2929, 0.7071], atol=6e-5)
    expected = [-0.39444, 25.60764, -27.63116]
    assert_allclose(fit.theta[["school[0]", "school[1]", "college"]], expected, atol=2e-4)
    second = fit.local_optima.iloc[1]
    assert (round(second["log_likelihood"], 2), second["status"]) == (-11977.72, "unbounded")


def test_buses_with_two_types():
    model, buses = fastirl.datasets.bus(groups=[1, 2, 3, 4])
    fit = fastirl.fit(Mixture(model, 2, vary="theta11"), buses, errors="sandwich")
    assert_allclose(fit.log_likelihood, -298.8409, atol=6e-5)
    assert_allclose(fit.type_shares, [0.4556, 0.5444], atol=6e-5)
    assert_allclose(fit.theta.iloc[:3], [11.88455, 2.50215, 5.30220], atol=1e-4)
    assert_allclose(fit.se.iloc[:3], [1.35593, 0.43811, 1.23600], atol=1e-4)


def test_electricity_with_two_types():
    first, first_errors, second, second_errors = find_reference_rows("electricity", "two types", 4)
    path = EXTERNAL_DATA_DIRECTORY / "electricity" / "electricity_long.csv"
    formula = "pf + cl + loc + wk + tod + seas"
    model = Logit.from_table(path, formula, case="chid", action="alt", cluster="id")
    fit = fastirl.fit(Mixture(model, 2), model.demonstrations, errors="sandwich")
    # The reference lists the larger type first.
    assert_allclose(fit.log_likelihood, first[7], atol=6e-5)
    assert_allclose(fit.type_shares, [second[6], first[6]], atol=6e-5)
    assert_allclose(fit.theta.iloc[:12], np.ravel([second[:6], first[:6]], "F"), atol=6e-5)
    assert_allclose(fit.se.iloc[:12], np.ravel([second_errors, first_errors], "F"), atol=6e-5)
    assert fastirl.fit(model, model.demonstrations).dispersion.statistic > 8


@pytest.mark.parametrize("fixed_type", [0, 1])
def test_swissmetro_with_class_that_ignores_time(fixed_type):
    (*theta, share, log_likelihood), errors = find_reference_rows("swissmetro", "two classes", 2)
    time = "I(TT / 100)"
    model = Logit.from_wide_table(
        EXTERNAL_DATA_DIRECTORY / "swissmetro" / "swissmetro.dat",
        f"I(mode == 'train') + I(mode == 'car') + {time}"
        " + I(CO / 100 * ((GA == 0) | (mode == 'car')))",
        action="mode",
        actions={1: "train", 2: "SM", 3: "car"},
        available="AV and (SP != 0 or mode == 'SM')",
        where="PURPOSE in (1, 3) and CHOICE != 0",
    )
    fixed = f"{time}[{fixed_type}]"
    mixture = Mixture(model, 2, vary=time)
    fit = fastirl.fit(mixture, model.demonstrations, fixed={fixed: 0}, errors="sandwich")
    assert_allclose(fit.log_likelihood, log_likelihood, atol=6e-4)
    assert_allclose(fit.type_shares[fixed_type], share, atol=6e-5)
    assert fit.theta[fixed] == 0
    assert_allclose(fit.theta.drop(fixed).iloc[:4], theta, atol=6e-5)
    assert_allclose(fit.se.drop(fixed), errors, atol=6e-5)
