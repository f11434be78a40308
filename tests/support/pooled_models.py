"""A pool of small tabular models, and the equivalent block-diagonal model."""

import numpy as np
from scipy.linalg import block_diag

from fastirl import Demonstrations, Pooled, Tabular

FEATURE_NAMES = ["a", "b", "c"]
MEMBER_FEATURES = [["a", "b"], ["c", "b", "a"], ["c"]]
STATE_COUNTS = [3, 5, 4]
THETA = {"a": 0.8, "b": -0.5, "c": 0.3}


def make_pooled_and_merged_problems(*, clusters=False, collinear=False, **options):
    """Return `(pool, datasets)` and the equivalent `(merged_model, merged_data)`.

    With `collinear`, feature "b" is 1000 times feature "a". `options` go to `Tabular`.
    """
    rng, options = np.random.default_rng(0), options or {"horizon": 4}
    member_transitions = [
        rng.dirichlet(np.ones(state_count), (state_count, 2)) for state_count in STATE_COUNTS
    ]
    feature_tables = [
        {name: rng.normal(size=(state_count, 2)) for name in names}
        for state_count, names in zip(STATE_COUNTS, MEMBER_FEATURES, strict=True)
    ]
    if collinear:
        for features in feature_tables[:2]:
            features["b"] = 1e3 * features["a"]
    models = [
        Tabular(transitions, features, **options)
        for transitions, features in zip(member_transitions, feature_tables, strict=True)
    ]
    states, actions = [], []
    for transitions, features, state_count in zip(
        member_transitions, feature_tables, STATE_COUNTS, strict=True
    ):
        model = Tabular(
            transitions, features, start=np.full(state_count, 1 / state_count), **options
        )
        theta = {name: THETA[name] / (1e3 if collinear and name == "b" else 1) for name in features}
        simulated = model.solve(theta).simulate(
            40, seed=state_count, steps=None if model.horizon else 4
        )
        states.append(simulated.states)
        actions.append(simulated.actions)
    weights = rng.integers(1, 4, (3, 40))
    cluster_labels = [
        [f"p{index}" for index in rng.integers(30, size=40)] if clusters else None
        for _ in STATE_COUNTS
    ]
    datasets = [
        Demonstrations(
            states[index], actions[index], weights=weights[index], clusters=cluster_labels[index]
        )
        for index in range(len(models))
    ]
    merged_model = Tabular(
        np.stack(
            [
                block_diag(*(transitions[:, action] for transitions in member_transitions))
                for action in range(2)
            ],
            axis=1,
        ),
        {
            name: np.vstack(
                [
                    features.get(name, np.zeros((state_count, 2)))
                    for features, state_count in zip(feature_tables, STATE_COUNTS, strict=True)
                ]
            )
            for name in FEATURE_NAMES
        },
        **options,
    )
    merged_data = Demonstrations(
        np.vstack([indices + offset for indices, offset in zip(states, [0, 3, 8], strict=True)]),
        np.vstack(actions),
        weights=weights.ravel(),
        clusters=np.concatenate(cluster_labels) if clusters else None,
    )
    return (Pooled(models), datasets), (merged_model, merged_data)
