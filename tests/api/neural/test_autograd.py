"""Second derivatives through `fastirl.neural`, against finite differences."""

from functools import partial

import numpy as np
import pytest
from continuous_models import NONLINEAR_THETA, make_nonlinear_model
from numpy.testing import assert_allclose

import fastirl
from fastirl.mdp import checkpointing

torch = pytest.importorskip("torch", reason="needs the torch extra")
from fastirl import neural  # noqa: E402

RNG = np.random.default_rng(0)
TRANSITIONS = 0.5 * RNG.dirichlet(np.ones(4), (4, 2)) + 0.5 * np.eye(4)[[1, 3]]
FEATURES = RNG.normal(size=(4, 2, 2))
OPTIONS = {
    "finite": {"horizon": 4, "discount": 0.9},
    "finite_terminal": {"horizon": 4, "terminal": [3]},
    "discounted": {"discount": 0.95},
    "discounted_terminal": {"discount": 0.9, "terminal": [3]},
    "undiscounted": {"terminal": [3], "offset": np.full((4, 2), [-2.0, -3.0])},
    "masked": {"discount": 0.9, "allowed": np.arange(8).reshape(4, 2) != 2},
}


def create_model(name, features=FEATURES, **options):
    options |= {"start": [0.5, 0.5, 0, 0], "temperature": 0.7}
    return fastirl.Tabular(TRANSITIONS, features, **OPTIONS[name], **options)


def create_loss(model, method="mle"):
    return neural.Loss(model, model.solve([0.4, -0.3]).simulate(60, steps=3, seed=1), method)


def draw_tensor(*shape):
    return torch.tensor(np.random.default_rng(1).normal(0, 0.3, shape), requires_grad=True)


def check_second_derivatives(function, point):
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(function, point, atol=1e-7, rtol=1e-5)
    assert torch.autograd.gradgradcheck(function, point, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("shape", [(4,), (4, 2)])
def test_soft_value_second_derivatives_match_finite_differences(name, shape):
    check_second_derivatives(partial(neural.soft_value, create_model(name)), draw_tensor(*shape))


def test_soft_value_second_derivatives_with_time_varying_rewards():
    model = create_model("finite_terminal")
    check_second_derivatives(partial(neural.soft_value, model), draw_tensor(4, 4, 2))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_loss_second_derivatives_match_finite_differences(name, method):
    loss = create_loss(create_model(name), method)
    check_second_derivatives(loss, draw_tensor(len(loss.features)))


@pytest.mark.parametrize("case", ["by_action", "by_step", "on_arrival", "checkpoints"])
def test_loss_second_derivatives_for_each_reward_layout(case, monkeypatch):
    rng = np.random.default_rng(2)
    features = rng.normal(size=(4, 4, 2, 2)) if case == "by_step" else FEATURES
    options = {}
    if case == "on_arrival":
        features, options = {"x": rng.normal(size=4), "y": FEATURES[..., 0]}, {"on_arrival": ["x"]}
    if case == "checkpoints":
        monkeypatch.setattr(checkpointing, "MAX_IN_MEMORY_POLICY_SIZE", 0)
    loss = create_loss(create_model("finite", features, **options))
    check_second_derivatives(loss, draw_tensor(len(loss.features), 2 if case == "by_action" else 1))


@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_continuous_loss_second_derivatives_match_finite_differences(method):
    model = make_nonlinear_model(resolution=9, temperature=0.7)
    loss = neural.Loss(model, model.solve(NONLINEAR_THETA).simulate(10, seed=0, steps=3), method)
    check_second_derivatives(lambda theta: loss(torch.tanh(loss.features @ theta)), draw_tensor(3))


@pytest.fixture(params=["linear_loss", "tanh_loss", "soft_value"])
def function(request):
    features = {"action": [[0, 1], [0, 1]], "state": [[0, 0], [1, 1]]}
    model = fastirl.Tabular([[0, 1], [0, 1]], features, horizon=4, start=[1, 0])
    loss = neural.Loss(model, model.solve([0.5, -0.3]).simulate(200, seed=0))
    return {
        "linear_loss": lambda theta: loss(loss.features @ theta),
        "tanh_loss": lambda theta: loss(torch.tanh(loss.features @ theta)),
        "soft_value": lambda theta: neural.soft_value(model, theta)[0, 0],
    }[request.param]


def test_torch_hessian_matches_central_differences(function):
    functional = torch.autograd.functional
    theta, direction = torch.tensor([[0.4, -0.2], [1.0, 2.0]], dtype=torch.float64)
    compute_gradient = partial(functional.jacobian, function)
    expected = torch.stack(
        [
            (compute_gradient(theta + offset) - compute_gradient(theta - offset)) / 2e-5
            for offset in 1e-5 * torch.eye(2, dtype=torch.float64)
        ]
    )
    assert expected.abs().max() > 0.01
    assert_allclose(functional.hessian(function, theta), expected, atol=1e-8)
    for multiply in (functional.hvp, functional.vhp):
        assert_allclose(multiply(function, theta, direction)[1], expected @ direction, atol=1e-8)


def test_jacobian_product_is_differentiable(function):
    def multiply_jacobian(theta, direction):
        return torch.autograd.functional.jvp(function, theta, direction, create_graph=True)[1]

    assert torch.autograd.gradcheck(multiply_jacobian, (draw_tensor(2), draw_tensor(2)))


def test_third_derivative_raises(function):
    def compute_hessian(theta):
        return torch.autograd.functional.hessian(function, theta, create_graph=True)

    with pytest.raises(NotImplementedError, match="third derivative"):
        torch.autograd.functional.jacobian(compute_hessian, draw_tensor(2))
