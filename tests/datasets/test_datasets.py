"""The bundled datasets reproduce published and independently recomputed estimates."""

import pytest
from pytest import approx

import fastirl
from fastirl import datasets

# (groups, discount): RC, theta11 and the choice log-likelihood.
BUS_ESTIMATES = {
    ((1, 2, 3), 0.9999): (11.72707, 4.82597, -132.3887),
    ((4,), 0.9999): (10.07494, 2.29309, -163.5843),
    ((1, 2, 3, 4), 0.9999): (9.75575, 2.62763, -300.2503),
    ((1, 2, 3), 0.0): (8.29862, 109.90381, -134.7468),
    ((4,), 0.0): (7.63578, 71.51331, -165.4585),
    ((1, 2, 3, 4), 0.0): (7.30557, 70.27706, -306.6411),
}
# (groups, discount): BHHH, Hessian and bus-clustered standard errors of RC and theta11.
BUS_STANDARD_ERRORS = {
    ((1, 2, 3), 0.9999): (2.6024, 1.7916, 1.9103, 1.3523, 1.3667, 1.0617),
    ((4,), 0.9999): (1.5815, 0.6383, 1.3513, 0.5538, 1.1502, 0.4843),
    ((1, 2, 3, 4), 0.9999): (1.2265, 0.6173, 0.9015, 0.4716, 0.6831, 0.4220),
    ((1, 2, 3), 0.0): (1.0462, 26.1630, 0.7364, 18.1496, 0.4873, 12.6637),
    ((4,), 0.0): (0.7197, 13.7779, 0.5820, 10.9755, 0.4239, 8.2524),
    ((1, 2, 3, 4), 0.0): (0.5067, 10.7500, 0.3704, 7.6547, 0.2540, 6.1179),
}


def compute_standard_errors(problem, estimator):
    return fastirl.fit(*problem, errors=estimator).se.tolist()


@pytest.mark.parametrize("case", BUS_ESTIMATES)
def test_bus_matches_recomputed_estimates(case):
    problem, expected = datasets.bus(*case), BUS_ESTIMATES[case]
    fit = fastirl.fit(*problem)
    assert fit.status == "converged"
    assert fit.theta.tolist() == approx(expected[:2], abs=1e-5)
    assert fit.log_likelihood == approx(expected[2], abs=1e-4)
    actual = [
        se
        for estimator in ("bhhh", "hessian", "sandwich")
        for se in compute_standard_errors(problem, estimator)
    ]
    assert actual == approx(BUS_STANDARD_ERRORS[case], abs=1e-4)


@pytest.mark.parametrize("case", BUS_ESTIMATES)
def test_bus_matches_table_ix(case):
    fit, published = fastirl.fit(*datasets.bus(*case), errors="bhhh"), datasets.TABLE_IX[case]
    assert fit.theta.to_dict() == approx(published.theta, abs=1e-3)
    # The data give 1.0462 where this row of the table has 1.0417.
    assert fit.se.to_dict() == approx(published.se, abs=5e-3 if case == ((1, 2, 3), 0) else 1e-3)


def test_bus_replacement_probabilities_match_reference():
    policy = fastirl.fit(*datasets.bus()).solution.policy
    expected = [4.2120e-5, 1.3085e-3, 0.010755, 0.034523, 0.072708]
    assert policy[[0, 20, 40, 60, 89], 1] == approx(expected, rel=1e-4)


def test_bus_rejects_unknown_group():
    with pytest.raises(fastirl.InputError, match="groups"):
        datasets.bus(groups=[4, 5])


@pytest.mark.parametrize(
    ("horizon", "discount", "theta", "log_likelihood"),
    [
        (50, 0.95, [1.02090, -0.03271, 0.22147, -0.45738, 1.94150, -3.14377, 0.21091], -12271.1495),
        (11, 0.95, [0.27164, -0.14028, 0.23075, -0.47763, 1.89737, -0.59671, 0.26038], -12317.0459),
        (50, 0.0, [0.55179, -0.18049, 0.52140, -0.79604, 1.98320, -0.74404, 0.35032], -12339.3070),
    ],
)
def test_careers_estimates_match_reference(horizon, discount, theta, log_likelihood):
    fit = fastirl.fit(*datasets.careers(horizon, discount))
    assert fit.theta.tolist() == approx(theta, abs=1e-5)
    assert fit.log_likelihood == approx(log_likelihood, abs=1e-4)


def test_careers_standard_errors_match_reference():
    expected_hessian = [0.07848, 0.01876, 0.01485, 0.03140, 0.02215, 0.14534, 0.00905]
    expected_clustered = [0.10509, 0.01936, 0.01377, 0.04818, 0.02800, 0.17890, 0.01076]
    assert compute_standard_errors(datasets.careers(), "hessian") == approx(
        expected_hessian, abs=1e-5
    )
    assert compute_standard_errors(datasets.careers(), "sandwich") == approx(
        expected_clustered, abs=1e-5
    )


def test_mice_estimates_match_reference():
    problem = datasets.mice()
    fit = fastirl.fit(*problem)
    assert fit.theta.tolist() == approx([0.750384, -0.029080, -0.455692], abs=1e-6)
    assert fit.log_likelihood == approx(-107737.5229, abs=1e-4)
    assert compute_standard_errors(problem, "hessian") == approx(
        [0.01697, 0.01856, 0.00626], abs=1e-5
    )
    assert compute_standard_errors(problem, "sandwich") == approx(
        [0.01388, 0.01508, 0.00855], abs=1e-5
    )


def test_careers_csv_is_readable_by_from_table():
    path = datasets.folder("careers") / "person_years.csv"
    data = fastirl.Demonstrations.from_table(
        path, episode="person", step="age", state="schooling", action="choice", origin=16
    )
    assert (data.episodes, data.decisions, data.first_step.max()) == (1373, 12359, 0)
