"""Every family satisfies the contract of `Loss` and `Evaluation`, under both methods."""

import pickle
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from continuous_models import NONLINEAR_THETA, make_chain_models, make_nonlinear_model
from logit_family import Logit
from logit_models import build_mode_model, make_mode_table
from mixture_models import make_machine_model, simulate_machines
from model_free_models import simulate_chain
from pooled_models import make_pooled_and_merged_problems
from quadratic_models import compute_finite_differences, make_dense_model, simulate_ragged_episodes
from route_enumeration import build_variant
from small_models import CORRIDOR_THETA, make_corridor_arrays

import fastirl
from fastirl import Demonstrations, Pooled, PooledDemonstrations, Tabular
from fastirl.data.grouping import group_by_cluster


def simulate_corridor(**options):
    model = Tabular(*make_corridor_arrays(), start=np.full(5, 0.2), temperature=0.7, **options)
    sample = model.solve(CORRIDOR_THETA).simulate(60, seed=0, steps=5)
    return model, sample.reweighted(np.arange(60) % 3 + 1), CORRIDOR_THETA


def build_estimated():
    _, data, theta = simulate_corridor(discount=0.9)
    return Tabular.from_demonstrations(data, make_corridor_arrays()[1], discount=0.9), data, theta


def build_network():
    network, trips = fastirl.datasets.town(5, trips=60)
    return network, trips, np.array(list(fastirl.datasets.TOWN_THETA.values()))


def build_varying_network(**options):
    links, nodes = fastirl.datasets.town_tables(5)
    formula = "minutes + link_constant + link_size + left_turn:age + I(minutes * (age > 1))"
    base = {"minutes": -4}
    network = fastirl.RoadNetwork(links, nodes=nodes, formula=formula, link_size=base, **options)
    theta = np.array([-3, -0.5, -0.4, -0.3, -0.6, 0.3, -0.1])[: len(network.names)]
    origins = nodes["node"].to_numpy()
    demand = {"origin": origins, "destination": np.roll(origins, 7), "age": origins % 3}
    return (
        network,
        network.solve(theta).simulate(demand | {"trips": 0 * origins + 3}, seed=0),
        theta,
    )


def build_network_with_gaps():
    complete, theta = build_variant("link states")
    demand = {"origin": ["o", "a"], "destination": ["e", "d"], "trips": [30, 30]}
    table = complete.solve(theta).simulate(demand, seed=0).to_table()
    trips = fastirl.Trips.read(table[(table["step"] == 0) | (table.index % 5 > 0)])
    network, _ = build_variant("link states", gaps="independent")
    return network, trips, np.array([*theta.values(), -1.5])


def build_linear_quadratic():
    model, theta = make_dense_model(0, horizon=6)
    return model, simulate_ragged_episodes(model, theta), theta


def build_continuous():
    model = make_nonlinear_model(resolution=12)
    return model, model.solve(NONLINEAR_THETA).simulate(40, seed=0), NONLINEAR_THETA


def build_fitted_values():
    model, exact_model = make_chain_models(4, horizon=3, discount=0.9)
    theta = np.array([0.4, 0.5])
    data = exact_model.solve(theta).simulate(40, seed=0)
    return model.build_initial_mesh(data), data, theta


def build_sampled():
    rng, theta = np.random.default_rng(0), np.array([0.8, -0.5])
    model = fastirl.Sampled(rng.normal(size=(3, 200, 2)))
    return model, model.demonstrations(theta + rng.normal(size=(3, 20, 2))), theta


def build_pooled():
    (pool, sets), _ = make_pooled_and_merged_problems()
    return pool, PooledDemonstrations(sets), np.array([0.8, -0.5, 0.3])


def build_logit():
    rng = np.random.default_rng(0)
    states, actions = rng.integers(6, size=(40, 4)), rng.integers(3, size=(40, 4))
    data = Demonstrations(states, actions, weights=np.arange(40) % 3)
    return Logit(rng.normal(size=(6, 3, 2)), ("a", "b")), data, np.array([1.0, -0.5])


def build_traits():
    options = {"actions": 2, "start": 0, "horizon": 4, "traits": {"skill": [-1, 0.5, 2]}}
    model = Tabular.from_rule("min(state + action, 3)", "state + action:skill", **options)
    return model, model.solve([0.3, 0.5]).simulate(40, seed=0), np.array([0.3, 0.5])


def build_mode_choice():
    model = build_mode_model(make_mode_table(40).assign(frequency_weight=lambda t: t.trip % 3))
    return model, model.demonstrations, np.array([0.5, -0.3, -1, -0.7, 0.8, 0.2])


def build_model_free():
    model, data, _ = simulate_chain(100)
    return model.fit_basis(data), data, np.array([1.5, -0.7])


def build_mixture():
    data = simulate_machines(40).reweighted(np.arange(40) % 3 + 1)
    mixture = fastirl.Mixture(make_machine_model(), 3, vary="replace", shares="state")
    theta = np.array([-1, -2, -4, -0.5, 0.2, -0.1, 0.3, 0.1])
    return mixture.with_observed_start(data), data, theta


BUILDERS = {
    "mixture": build_mixture,
    "finite horizon": lambda: simulate_corridor(horizon=5),
    "stationary": lambda: simulate_corridor(discount=0.9),
    "estimated": build_estimated,
    "network": build_network,
    "link size": build_varying_network,
    "nested": lambda: build_varying_network(scale=["main_road", "out_degree"], discount=0.9),
    "gaps": build_network_with_gaps,
    "linear-quadratic": build_linear_quadratic,
    "continuous": build_continuous,
    "fitted values": build_fitted_values,
    "sampled": build_sampled,
    "model-free": build_model_free,
    "pooled": build_pooled,
    "example": build_logit,
    "traits": build_traits,
    "logit": build_mode_choice,
}


class Case(NamedTuple):
    model: object
    data: Demonstrations
    method: str
    theta: np.ndarray
    loss: object


@cache
def build_problem(family):
    return BUILDERS[family]()


@pytest.fixture(
    scope="module",
    params=[
        (family, method)
        for family in BUILDERS
        for method in ("mle", "minmax")
        if method == "mle" or family not in ("nested", "gaps", "model-free", "mixture")
    ],
    ids="-".join,
)
def case(request):
    family, method = request.param
    model, data, theta = build_problem(family)
    return Case(model, data, method, 1.1 * theta, model.build_loss(data, method))


def assert_close(actual, expected, tolerance=1e-9):
    """Compare relative to the largest expected entry, which must not be 0."""
    assert np.shape(actual) == np.shape(expected)
    scale = np.abs(expected).max()
    assert 0 < scale < np.inf
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_same_evaluation(actual, expected, factor=1):
    for name in ("value", "gradient", "hessian", "information"):
        assert_close(getattr(actual, name), factor * getattr(expected, name))


def test_gradient_matches_finite_differences(case):
    expected = compute_finite_differences(lambda x: case.loss.evaluate(x).value, case.theta)
    assert_close(case.loss.evaluate(case.theta).gradient, expected, 1e-7)


def test_hessian_matches_finite_differences(case):
    expected = compute_finite_differences(lambda x: case.loss.evaluate(x).gradient, case.theta)
    assert_close(case.loss.evaluate(case.theta).hessian, expected, 1e-7)


def test_scores_sum_to_minus_gradient(case):
    evaluation, units = case.loss.evaluate(case.theta), group_by_cluster(case.data)
    # The influence through a first stage has mean 0, so it does not change the sum.
    for variant in (evaluation, evaluation.fix_first_stage()):
        scores, information = variant.compute_scores(units.groups, with_information=False)
        assert information is None
        assert_close(units.multiplicities @ scores, -evaluation.gradient)


def test_information_shares_sum_to_information(case):
    evaluation, units = case.loss.evaluate(case.theta), group_by_cluster(case.data)
    _, shares = evaluation.compute_scores(units.groups, with_information=True)
    assert_close(np.tensordot(units.multiplicities, shares, 1), evaluation.information)
    assert np.linalg.eigvalsh(evaluation.information).min() > 0


only_likelihood = pytest.mark.parametrize(
    "case", [(family, "mle") for family in BUILDERS], indirect=True, ids="-".join
)


@only_likelihood
def test_group_log_likelihoods_sum_to_loss_and_differentiate_to_scores(case):
    evaluation, units = case.loss.evaluate(case.theta), group_by_cluster(case.data)
    values = evaluation.compute_log_likelihoods(units.groups)
    assert_close(units.multiplicities @ values, -evaluation.value)
    step = 1e-6 * case.theta
    upper, lower = (
        case.loss.evaluate(case.theta + sign * step).compute_log_likelihoods(units.groups)
        for sign in (1, -1)
    )
    scores = evaluation.fix_first_stage().compute_scores(units.groups, with_information=False)[0]
    assert_close((upper - lower) / 2, scores @ step, 1e-6)


@only_likelihood
def test_weighted_hessian_equals_hessian_of_reweighted_loss(case):
    weights = case.data.weights * np.random.default_rng(0).uniform(size=len(case.data))
    evaluation = case.loss.evaluate(case.theta)
    if (actual := evaluation.compute_weighted_hessian(weights)) is None:
        pytest.skip("the member is optional")
    loss = case.model.build_loss(case.data.with_weights(weights), "mle")
    assert_close(actual, loss.evaluate(case.theta).hessian)


def test_change_basis_composes_with_loss(case):
    perturbation = np.random.default_rng(0).normal(size=len(case.theta))
    basis, z = np.column_stack([case.theta, perturbation]), np.array([1.0, 0.01])
    transformed = case.loss.change_basis(basis)
    actual, expected = transformed.evaluate(z), case.loss.evaluate(basis @ z)
    assert transformed.parameter_count == 2
    assert_close(actual.value, expected.value)
    assert_close(actual.gradient, expected.gradient @ basis)
    assert_close(actual.hessian, basis.T @ expected.hessian @ basis)
    assert_close(actual.information, basis.T @ expected.information @ basis)


@pytest.mark.parametrize("kind", ["hessian", "information"])
def test_curvature_operator_matches_matrix(case, kind):
    evaluation = case.loss.evaluate(case.theta)
    operator = evaluation.get_curvature_operator(kind)
    columns = [operator.matvec(vector) for vector in np.eye(len(case.theta))]
    assert_close(np.array(columns), getattr(evaluation, kind))
    assert operator.diagonal.shape == case.theta.shape and (operator.diagonal >= 0).all()


def test_pooling_two_copies_doubles_loss(case):
    if isinstance(case.model, fastirl.Mixture):
        pytest.skip("a mixture contains a pool, and cannot be in one")
    is_pool = isinstance(case.model, Pooled)
    models, sets = (case.model.models, case.data.sets) if is_pool else ([case.model], [case.data])
    # One `Sampled` object may not be pooled with itself, so the second models are copies.
    loss = Pooled(models + pickle.loads(pickle.dumps(models))).build_loss(2 * sets, case.method)
    assert loss.info.decision_count == pytest.approx(2 * case.loss.info.decision_count)
    assert loss.info.normalizer == pytest.approx(2 * case.loss.info.normalizer)
    assert_same_evaluation(loss.evaluate(case.theta), case.loss.evaluate(case.theta), factor=2)


def test_pickled_model_and_data_give_same_loss(case):
    expected = case.loss.evaluate(case.theta)
    model, data = pickle.loads(pickle.dumps((case.model, case.data)))
    assert model.format_description() == case.model.format_description()
    assert_same_evaluation(model.build_loss(data, case.method).evaluate(case.theta), expected)
