"""Nonlinear rewards, against finite differences and against linear fits."""

import subprocess
import sys

import numpy as np
import pytest
from small_models import assert_allclose

import fastirl

torch = pytest.importorskip("torch", reason="needs the torch extra")
from fastirl import neural  # noqa: E402

# These networks are too small for threads to help.
torch.set_num_threads(1)
RNG = np.random.default_rng(0)
TRANSITIONS = 0.5 * RNG.dirichlet(np.ones(4), (4, 2)) + 0.5 * np.eye(4)[[1, 3]]
FEATURES = RNG.normal(size=(4, 2, 2))
PROBLEMS = {
    "horizon": {"horizon": 3, "discount": 0.9},
    "discounted": {"discount": 0.99},
    "absorbing": {"terminal": [3], "offset": np.full((4, 2), [-1.0, -2.0])},
}
parametrize_problem = pytest.mark.parametrize("problem", PROBLEMS)


def make_small_model(problem, features=FEATURES, **options):
    start = [0.5, 0.5, 0, 0]
    return fastirl.Tabular(
        TRANSITIONS, features, start=start, temperature=0.7, **PROBLEMS[problem], **options
    )


def simulate_episodes(model, episode_count=300):
    return model.solve([0.4, -0.3]).simulate(episode_count, steps=3, seed=1)


def make_mlp(input_count, output_count=1, width=16):
    torch.manual_seed(0)
    layers = (
        torch.nn.Linear(input_count, width),
        torch.nn.Tanh(),
        torch.nn.Linear(width, output_count),
    )
    return torch.nn.Sequential(*layers)


def make_ring_problem():
    """Return a 30-state ring model and an expert whose reward is nonlinear in its feature."""
    cells = np.arange(30)
    successors = np.column_stack([cells - 1, cells, cells + 1]) % 30
    options = {"horizon": 8, "start": np.full(30, 1 / 30)}
    x = np.cos(2 * np.pi * cells / 30)
    expert = fastirl.Tabular(successors, {"nonlinear": np.cos(3 * x)}, **options).solve([1.0])
    return fastirl.Tabular(successors, {"x": x}, **options), expert


def test_import_and_linear_fit_do_not_load_torch():
    code = (
        "import sys, fastirl; fastirl.fit(*fastirl.datasets.bus()).summary();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@parametrize_problem
@pytest.mark.parametrize("shape", [(4,), (4, 2), (3, 4, 2)])
def test_soft_value_passes_gradcheck(problem, shape):
    model = make_small_model(problem)
    reward = torch.tensor(RNG.normal(size=shape) / 3, requires_grad=True)
    if len(shape) == 3 and model.horizon is None:
        with pytest.raises(fastirl.InputError, match="horizon"):
            neural.soft_value(model, reward)
    else:
        assert torch.autograd.gradcheck(lambda table: neural.soft_value(model, table), reward)


@parametrize_problem
def test_soft_value_matches_solve(problem):
    model = make_small_model(problem)
    values = neural.soft_value(model, torch.tensor(FEATURES @ [0.4, -0.3]).float())
    assert values.dtype == torch.float32
    assert_allclose(values.numpy(), model.solve([0.4, -0.3]).values, 1e-5)


@parametrize_problem
@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_loss_passes_gradcheck(problem, method):
    model = make_small_model(problem)
    loss = neural.Loss(model, simulate_episodes(model), method)
    rewards = torch.tensor(RNG.normal(size=len(loss.features)) / 3, requires_grad=True)
    assert torch.autograd.gradcheck(loss, rewards)


@parametrize_problem
@pytest.mark.parametrize("method", ["mle", "minmax"])
def test_linear_network_matches_linear_fit(problem, method):
    model = make_small_model(problem, np.dstack([FEATURES * [1e-3, 1e3], np.ones((4, 2))]))
    data = simulate_episodes(make_small_model(problem), 5000)
    linear = fastirl.fit(model, data, method=method)
    fit = neural.fit(model, data, torch.nn.Linear(3, 1), method=method, held_out=None)
    assert fit.status == "converged"
    assert_allclose(fit.solution.policy, linear.solution.policy, 1e-5)
    assert_allclose(fit.log_likelihood / linear.log_likelihood, 1, 1e-6)


def test_on_arrival_rewards_are_averaged_after_nonlinearity():
    x = np.array([0.0, 1.0, 2.0, 3.0])
    squared = make_small_model("horizon", {"x": x}, on_arrival=["x"]).with_reward(
        lambda features: features[:, 0] ** 2
    )
    expected = make_small_model("horizon", {"x": x**2}, on_arrival=["x"])
    assert_allclose(squared.solve([1]).values, expected.solve([1]).values, 1e-12)


def test_fit_recovers_from_infeasible_initial_weights():
    model = fastirl.Tabular([[0, 1], [-1, -1]], {"wait": [[1, 0], [0, 0]]}, terminal=[1])
    data = fastirl.Demonstrations([[0], [0, 0], [0] * 4], [[1], [0, 1], [0, 0, 0, 1]])
    network = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(network.bias, 5.0)
    fit = neural.fit(model, data, network, held_out=None)
    assert_allclose(fit.solution.policy[0], [4 / 7, 3 / 7], 1e-6)


def test_fit_improves_on_linear_fit_and_restores_best_held_out_step():
    model, expert = make_ring_problem()
    data, network = expert.simulate(600, seed=0), make_mlp(1)
    initial_weights = [weight.clone() for weight in network.parameters()]
    fit = neural.fit(model, data, network)
    linear_kl = fastirl.compare(model, expert.policy, fastirl.fit(model, data)).kl
    assert 5 * fastirl.compare(model, expert.policy, fit).kl < linear_kl
    assert fit.best_step == fit.history["held_out"].idxmax() < len(fit.history) - 1
    assert_allclose(fit.score(fastirl.hold_out(data)[1]), fit.history["held_out"].max(), 1e-10)
    assert all(map(torch.equal, initial_weights, network.parameters(), strict=False))
    assert "no standard errors" in fit.summary()
    assert len(fit.solution.simulate(5, seed=0)) == 5


def test_network_may_mutate_its_input():
    model, expert = make_ring_problem()
    data, histories = expert.simulate(100, seed=0), []
    for inplace in (False, True):
        network = torch.nn.Sequential(torch.nn.LeakyReLU(0.5, inplace), make_mlp(1))
        with pytest.warns(fastirl.FitWarning):
            histories.append(neural.fit(model, data, network, steps=3).history.to_numpy())
    assert_allclose(*histories)


def test_fit_warns_at_step_limit():
    model, expert = make_ring_problem()
    with pytest.warns(fastirl.FitWarning, match="still improving"):
        fit = neural.fit(model, expert.simulate(100, seed=0), make_mlp(1), steps=2)
    assert fit.status == "out of steps"


def test_saturated_clone_matches_observed_frequencies():
    model = make_small_model("discounted", np.eye(4))
    data = simulate_episodes(make_small_model("discounted"))
    fit = neural.clone(model, data, torch.nn.Linear(4, 2), held_out=None)
    assert_allclose(fit.solution.policy, fastirl.clone(model, data).policy, 1e-5)
    with pytest.raises(fastirl.InputError, match="2 outputs"):
        neural.clone(model, data, torch.nn.Linear(4, 1))


def test_load_restores_weights_into_new_network(tmp_path):
    model, expert = make_ring_problem()
    fit = neural.fit(model, expert.simulate(100, seed=0), make_mlp(1))
    fit.save(tmp_path / "ring.fit")
    loaded = fastirl.load(tmp_path / "ring.fit", network=make_mlp(1))
    assert_allclose(loaded.solution.policy, fit.solution.policy, 1e-12)
    assert loaded.summary() == fit.summary()
    with pytest.raises(fastirl.InputError, match="not shaped like"):
        fastirl.load(tmp_path / "ring.fit", network=make_mlp(1, width=3))


def test_plots_show_training_loss_and_learned_reward():
    model, expert = make_ring_problem()
    fit = neural.fit(model, expert.simulate(100, seed=0), make_mlp(1))
    assert_allclose(fit.plot().axes[0].lines[0].get_ydata(), fit.history["loss"], 1e-12)
    plotted_rewards = fit.plot("reward").axes[0].lines[0].get_ydata()
    assert_allclose(
        plotted_rewards,
        fit.network.of(np.cos(2 * np.pi * np.arange(30) / 30)[:, None]),
        1e-9,
    )


@pytest.mark.parametrize(
    ("make_network", "message"),
    [
        (lambda: torch.nn.Linear(5, 1), "batch of 2 features"),
        (lambda: torch.nn.Linear(2, 3), "gives 3 numbers"),
        (lambda: np.tanh, "torch.nn.Module"),
        (
            lambda: torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Threshold(9, np.nan)),
            "is nan",
        ),
    ],
)
def test_fit_rejects_invalid_networks(make_network, message):
    model = make_small_model("horizon")
    with pytest.raises(fastirl.InputError, match=message):
        neural.fit(model, simulate_episodes(model), make_network())


def make_bimodal_problem(**options):
    """Return a model whose only feature is the action, a bimodal expert, and a network."""
    defaults = {"state_bounds": (-1, 1), "action_bounds": (-1, 1), "horizon": 1, "start": 0.0}
    expert_model = fastirl.Continuous(
        lambda x, u, _: x, lambda _, u: (abs(u) - 0.6) ** 2, **defaults
    )
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16), torch.nn.Tanh()
    return (
        fastirl.Continuous(lambda x, u, _: x, lambda _, u: u, **defaults | options),
        expert_model.solve([-200]),
        torch.nn.Sequential(*layers, torch.nn.Linear(16, 1)),
    )


def test_fit_does_not_overfit_between_action_nodes():
    model, expert, network = make_bimodal_problem(resolution=5)
    fit = neural.fit(model, expert.simulate(300, seed=0), network, patience=10)
    # Negative entropy of a mixture of two Gaussians with standard deviation 0.05.
    expected_score = -np.log(2 * 0.05 * np.sqrt(2 * np.pi * np.e))
    assert abs(fit.score(expert.simulate(3000, seed=1)) - expected_score) < 0.06
    assert fastirl.compare(model, expert, fit).kl < 0.06


def test_fit_raises_if_refinement_exceeds_budget():
    model, expert, network = make_bimodal_problem(resolution=5, budget=1e4)
    with pytest.raises(fastirl.FitError, match="overfits the mesh"):
        neural.fit(model, expert.simulate(600, seed=0), network)


def test_continuous_fit_rejects_network_with_multiple_outputs():
    model, expert, _ = make_bimodal_problem()
    with pytest.raises(fastirl.InputError, match="must give one"):
        neural.fit(model, expert.simulate(20, seed=0), torch.nn.Linear(1, 3))


def test_continuous_clone_matches_linear_regression(tmp_path):
    def step(x, u, _):
        return np.tanh(x + u)

    def compute_features(x, u):
        return np.hstack([x * u, u**2])

    model = fastirl.Continuous(
        step,
        compute_features,
        state_bounds=(-1, 1),
        action_bounds=(-4, 4),
        horizon=3,
        resolution=17,
    )
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (200, 3))
    actions = -0.7 * states + rng.normal(0, 0.4, states.shape)
    data, network = fastirl.Demonstrations(states, actions), torch.nn.Linear(2, 1)
    clone = neural.clone(model, data, network, held_out=0)
    gain = np.vdot(states, actions) / np.vdot(states, states)
    expected = -np.log(2 * np.pi * np.e * np.mean((actions - gain * states) ** 2)) / 2
    assert abs(clone.score(data) - expected) < 1e-3
    assert abs(clone.solution.mean_action([1.0]).item() - gain) < 1e-2
    clone.save(tmp_path / "clone.fit")
    loaded = fastirl.load(
        tmp_path / "clone.fit", step=step, features=compute_features, network=network
    )
    assert loaded.score(data) == pytest.approx(clone.score(data))
    assert fastirl.compare(model, clone, loaded).kl < 1e-12
    state_only_model = fastirl.Continuous(
        step, lambda x, _: x, state_bounds=(-1, 1), action_bounds=(-4, 4), horizon=3
    )
    with pytest.raises(fastirl.InputError, match="Add the action"):
        neural.clone(state_only_model, data, torch.nn.Linear(1, 1))


def test_fit_holds_out_nothing_from_population_data():
    model = fastirl.Tabular([[0, 1], [0, 1]], {"x": [0.0, 1.0]}, horizon=3, start=[0.5, 0.5])
    policy = model.solve([1.0]).policy
    population = fastirl.Demonstrations.from_policy(model, policy)
    fit = neural.fit(model, population, torch.nn.Linear(1, 1))
    assert fastirl.compare(model, policy, fit).kl < 1e-10
