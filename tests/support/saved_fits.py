"""A small fit of each family. Run this file to write those missing from fixtures/saved."""

import json
from functools import cache

import numpy as np
from locations import FIXTURE_DIRECTORY
from scipy import sparse
from small_models import make_corridor_arrays, simulate_corridor_episodes

import fastirl
from fastirl.serialization.archive import FORMAT_VERSION

SAVED_FIT_DIRECTORY = FIXTURE_DIRECTORY / "saved"
UNIFORM_START = np.full(5, 0.2)


def step_linear(states, actions, rng):
    return 0.8 * states + actions + 0.3 * rng.standard_normal(states.shape)


def compute_features(states, actions):
    return {"distance": states[:, 0] ** 2, "effort": actions[:, 0] ** 2}


MODEL_FUNCTIONS = {"continuous": {"step": step_linear, "features": compute_features}}


def make_tabular_fit():
    rng, (_, features) = np.random.default_rng(0), make_corridor_arrays()
    allowed = np.ones((5, 5, 2), bool)
    allowed[1, 1, 0] = False
    model = fastirl.Tabular(
        [make_corridor_arrays(slip=slip)[0] for slip in (0.1, 0.2, 0.3, 0.2, 0.1)],
        {**features, "hurry": np.arange(5.0)[:, None, None] * features["right"]},
        horizon=5,
        discount=0.9,
        terminal=[4],
        allowed=allowed,
        start=[0.5, 0.25, 0.25, 0, 0],
        temperature=2,
        reference=[1, 1.5],
        offset=rng.normal(size=5),
        on_arrival="middle",
        states=["NA", "007", 7, (1, "é"), "end"],
        actions=["left", "right"],
    )
    simulated = model.solve([1, -1, 0.5, 0.2]).simulate(60, seed=0)
    data = fastirl.Demonstrations(
        simulated.state_sequences,
        simulated.action_sequences,
        weights=rng.integers(1, 4, 60),
        clusters=np.arange(60) // 2,
        names=[f"e{index}" for index in range(60)],
    )
    return fastirl.fit(model, data, errors="bootstrap", draws=50)


def make_sparse_fit():
    features, cells = sparse.csr_array(np.eye(5)[:, 1:]), [(0, column) for column in range(5)]
    model = fastirl.Tabular(
        make_corridor_arrays()[0], features, discount=0.9, start=UNIFORM_START, states=cells
    )
    data = model.solve([0.5, -0.5, 0, 1]).simulate(20, seed=0, steps=10)
    return fastirl.fit(model, data, method="minmax", penalty=0.1)


def make_population_fit():
    model = fastirl.Tabular(*make_corridor_arrays(), horizon=4, discount=0.8, start=UNIFORM_START)
    return fastirl.fit(model, fastirl.Demonstrations.from_policy(model, [0.8, -0.6, -0.3]))


def make_estimated_fit():
    data = simulate_corridor_episodes(40, 6)
    model = fastirl.Tabular.from_demonstrations(
        data, make_corridor_arrays()[1], discount=0.9, on_arrival="middle"
    )
    return fastirl.fit(model, data)


def make_survey_fit():
    weights = np.random.default_rng(0).uniform(500, 1500, 40)
    model = fastirl.Tabular(*make_corridor_arrays(), horizon=4, start=UNIFORM_START)
    simulated = model.solve([0.8, -0.6, -0.3]).simulate(40, seed=0)
    return fastirl.fit(
        model,
        fastirl.Demonstrations(
            simulated.state_sequences, simulated.action_sequences, weights=weights
        ),
    )


def make_network_fit():
    links = {"link": [*"abcd"], "from_node": [*"AABB"], "to_node": [*"BBCC"], "km": [1, 2, 1, 3]}
    routes = [["a", "c"], ["a", "d"], ["b", "c"]]
    trips = fastirl.Trips(routes, weights=[20, 3, 7])
    return fastirl.fit(fastirl.RoadNetwork(links, features=["km"]), trips)


def make_quadratic_fit():
    costs = fastirl.LinearQuadratic.costs(1, 1)
    model = fastirl.LinearQuadratic(
        [[0.9]], [[1.0]], costs, horizon=5, noise=[[0.1]], start=([1.0], [[0.5]])
    )
    return fastirl.fit(model, model.solve([1.0, 0.5]).simulate(20, seed=0))


def make_sampled_fit():
    model = fastirl.Sampled({"heads": [0, 1] * 500})
    return fastirl.fit(model, model.demonstrations({"heads": [1, 0]}, weights=[30, 10]))


def make_continuous_model():
    bounds = {"state_bounds": ([-6], [6]), "action_bounds": ([-3], [3])}
    return fastirl.Continuous(step_linear, compute_features, horizon=3, start=[[1.0]], **bounds)


def make_continuous_fit():
    model = make_continuous_model()
    return fastirl.fit(model, model.solve([-1, -1]).simulate(20, seed=0))


def make_pooled_fit():
    long_model = fastirl.Tabular(*make_corridor_arrays(slip=0.3), horizon=6, start=UNIFORM_START)
    models = {
        "short": fastirl.Tabular(*make_corridor_arrays(), horizon=4, start=UNIFORM_START),
        "long": long_model,
    }
    datasets = {}
    for seed, (name, model) in enumerate(models.items()):
        simulated = model.solve([0.8, -0.6, -0.3]).simulate(30, seed=seed)
        clusters = [f"p{index // 2 + 5 * seed}" for index in range(30)]
        datasets[name] = fastirl.Demonstrations(
            simulated.state_sequences, simulated.action_sequences, clusters=clusters
        )
    return fastirl.fit(fastirl.Pooled(models), datasets)


# The keys are the names of released files in SAVED_FIT_DIRECTORY, so they cannot change.
FIT_FACTORIES = {
    "tabular": cache(make_tabular_fit),
    "scattered": cache(make_sparse_fit),
    "endless": cache(make_population_fit),
    "estimated": cache(make_estimated_fit),
    "survey": cache(make_survey_fit),
    "network": cache(make_network_fit),
    "quadratic": cache(make_quadratic_fit),
    "sampled": cache(make_sampled_fit),
    "continuous": cache(make_continuous_fit),
    "pooled": cache(make_pooled_fit),
}

if __name__ == "__main__":
    for name, make_fit in FIT_FACTORIES.items():
        if not (path := SAVED_FIT_DIRECTORY / f"{FORMAT_VERSION}-{name}.fit").exists():
            (fit := make_fit()).save(path)
            results = {"theta": fit.theta.to_dict(), "se": fit.se.to_dict()}
            results["log_likelihood"] = fit.log_likelihood
            path.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
