"""Invalid input raises an error that names it; valid input in any layout is never mutated."""

import copy

import numpy as np
import pytest
from scipy import sparse
from small_models import (
    assert_allclose,
    assert_input_error,
    make_corridor_arrays,
    parametrize_methods,
    simulate_corridor_episodes,
)

import fastirl
from fastirl import Demonstrations, Tabular

parametrize_nonfinite = pytest.mark.parametrize("nonfinite", [np.nan, np.inf, -np.inf])
TRANSITIONS, NAMED_FEATURES = make_corridor_arrays(slip=0.25)
SUCCESSORS = make_corridor_arrays(slip=0)[0].argmax(axis=2)
FEATURES = np.stack(
    [np.broadcast_to(values.T, (2, 5)).T for values in NAMED_FEATURES.values()], axis=2
)
STATES, ACTIONS = np.array([[0, 1, 2, 3], [4, 3, 2, 1]]), np.array([[1, 1, 1], [0, 0, 0]])


def replace_entry(array, index, value):
    array = np.array(array, np.result_type(array, value))
    array[index] = value
    return array


def to_sparse_rows(array, form=sparse.csr_array):
    return form(array.reshape(10, -1))


def build_model(**changes):
    return Tabular(**{"transitions": TRANSITIONS, "features": FEATURES, "horizon": 3} | changes)


def fit_episodes(states=STATES, actions=ACTIONS, *, model=None, method="mle", **options):
    return fastirl.fit(
        model or build_model(), Demonstrations(states, actions, **options), method=method
    )


# Models


@pytest.mark.parametrize("form", [np.array, to_sparse_rows], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "row",
    [
        [np.nan, 0, 1, 0, 0],
        [np.inf, 0, 0, 0, 0],
        [np.inf, -np.inf, 1, 0, 0],
        [1.5, -0.5, 0, 0, 0],
        [0.5, 0.49, 0, 0, 0],
        [0.5, 0.50001, 0, 0, 0],
        [0.0, 0, 0, 0, 0],
    ],
    ids=str,
)
def test_tabular_rejects_invalid_transition_row(form, row):
    with assert_input_error("state 3", "action 1"):
        build_model(transitions=form(replace_entry(TRANSITIONS, (3, 1), np.array(row))))


def test_transition_row_error_names_step():
    with assert_input_error("state 3", "action 1", r"(step|time) 1|\[1\]"):
        build_model(transitions=[TRANSITIONS, replace_entry(TRANSITIONS, (3, 1, 0), 0.5)])


@pytest.mark.parametrize("successor", [5, -2, 2**40])
def test_tabular_rejects_out_of_range_successor(successor):
    with assert_input_error("state 3", "action 1", str(successor)):
        build_model(transitions=replace_entry(SUCCESSORS, (3, 1), successor))


@pytest.mark.parametrize("successor", [1.5, np.nan])
def test_tabular_rejects_noninteger_successor(successor):
    with assert_input_error("state 3", "action 1"):
        build_model(transitions=replace_entry(SUCCESSORS, (3, 1), successor))


@parametrize_nonfinite
@pytest.mark.parametrize(
    ("features", "index", "location"),
    [
        (FEATURES[:, 0], (3, 2), "state 3"),
        (FEATURES, (3, 1, 2), "state 3.*action 1"),
        (np.stack([FEATURES] * 3), (2, 3, 1, 2), "state 3.*action 1"),
    ],
    ids=["state", "pair", "timed"],
)
def test_tabular_rejects_nonfinite_feature(features, index, location, nonfinite):
    with assert_input_error("gamma", location):
        build_model(
            features=replace_entry(features, index, nonfinite), names=["alpha", "beta", "gamma"]
        )


@parametrize_nonfinite
def test_tabular_rejects_nonfinite_sparse_or_named_feature(nonfinite):
    with assert_input_error("state 3", "action 1"):
        build_model(features=to_sparse_rows(replace_entry(FEATURES, (3, 1, 2), nonfinite)))
    with assert_input_error("middle", "state 3"):
        build_model(
            features=NAMED_FEATURES
            | {"middle": replace_entry(NAMED_FEATURES["middle"], 3, nonfinite)}
        )


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["offset", "reference"])
def test_tabular_rejects_nonfinite_offset_or_reference(name, nonfinite):
    with assert_input_error(name, "state 3", "action 1"):
        build_model(**{name: replace_entry(np.ones((5, 2)), (3, 1), nonfinite)})


INVALID_ARGUMENTS = {
    "transitions": {
        "actions first": TRANSITIONS.transpose(1, 0, 2),
        "not square": TRANSITIONS[:, :, :4],
        "flat": np.ones(5),
        "no states": np.zeros((0, 2, 0)),
        "no actions": np.zeros((5, 0, 5)),
        "sparse with a row missing": to_sparse_rows(TRANSITIONS)[:9],
        "too few steps": [TRANSITIONS],
        "too many steps": [TRANSITIONS] * 4,
        "steps of different shapes": [TRANSITIONS, make_corridor_arrays(4)[0]],
        "empty list": [],
        "complex": TRANSITIONS + 0j,
        "text": "transitions.csv",
        "none": None,
    },
    "features": {
        "missing state": FEATURES[:4],
        "missing action": FEATURES[:, :1],
        "missing step": np.stack([FEATURES] * 2),
        "five axes": FEATURES[None, None],
        "no columns": FEATURES[..., :0],
        "empty dict": {},
        "named, missing state": {"x": np.ones(4)},
        "sparse, missing row": to_sparse_rows(FEATURES)[:9],
        "ragged": [[1, 2], [3]],
        "text": np.full((5, 1), "high"),
        "complex": FEATURES * 1j,
        "none": None,
    },
    "horizon": {str(value): value for value in (0, -1, 2.5, np.nan, np.inf, "3", True, None)},
    "discount": {str(value): value for value in (-0.1, 1.01, np.nan, "0.9", None)},
    "temperature": {str(value): value for value in (0, -1, np.nan, np.inf)},
    "terminal": {
        "too high": [5],
        "negative": [-1],
        "fractional": [1.5],
        "nan": [np.nan],
        "short mask": np.array([True, False]),
    },
    "allowed": {
        "transposed": np.ones((2, 5), bool),
        "missing step": np.ones((2, 5, 2), bool),
        "fractions": np.full((5, 2), 0.5),
    },
    "start": {
        "short": [0.5, 0.5],
        "sum": [0.5, 0.4, 0, 0, 0],
        "negative": [1.5, -0.5, 0, 0, 0],
        "nan": [np.nan, 1, 0, 0, 0],
        "zero": np.zeros(5),
    },
    "reference": {"long": [1, 1, 1], "negative": [1, -1], "transposed": np.ones((2, 5))},
    "offset": {"short": np.ones(4), "transposed": np.ones((2, 5)), "steps": np.ones((2, 5, 2))},
    "names": {"too few": ["a", "b"], "repeated": ["a", "b", "a"]},
    "on_arrival": {"unknown": ["goal"]},
}
MESSAGE_PATTERNS = {"names": "name", "features": "feature", "transitions": "transition"}


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, cases in INVALID_ARGUMENTS.items() for case in cases]
)
def test_tabular_error_names_invalid_argument(name, case):
    with assert_input_error(MESSAGE_PATTERNS.get(name, name)):
        build_model(**{name: INVALID_ARGUMENTS[name][case]})


@pytest.mark.parametrize(
    "changes",
    [
        {"transitions": [TRANSITIONS, TRANSITIONS]},
        {"features": np.stack([FEATURES] * 3)},
        {"allowed": np.ones((3, 5, 2), bool)},
        {"offset": np.ones((3, 5, 2))},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_time_varying_argument_requires_horizon(changes):
    with assert_input_error("horizon"):
        build_model(horizon=None, discount=0.9, **changes)


def test_on_arrival_requires_state_feature():
    with assert_input_error("right", "on_arrival"):
        build_model(features=NAMED_FEATURES, on_arrival=["right"])


def test_on_arrival_requires_last_step_transitions():
    with assert_input_error("on_arrival"):
        build_model(
            transitions=[TRANSITIONS, TRANSITIONS], features=NAMED_FEATURES, on_arrival=["middle"]
        )


def test_tabular_rejects_state_without_successors():
    with assert_input_error("state 3"):
        build_model(transitions=replace_entry(SUCCESSORS, 3, -1))


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("name", ["transitions", "features"])
@pytest.mark.parametrize(
    ("attribute", "index", "value"),
    [
        ("indices", 3, 10**6),
        ("indices", 3, -1),
        ("indptr", 0, -(10**6)),
        ("indptr", 1, 10**6),
        ("indptr", 2, -1),
        ("indptr", -1, 10**6),
    ],
)
def test_tabular_rejects_corrupt_sparse_indices(form, name, attribute, index, value):
    matrix = to_sparse_rows({"transitions": TRANSITIONS, "features": FEATURES}[name], form)
    getattr(matrix, attribute)[index] = value
    with assert_input_error(MESSAGE_PATTERNS[name]):
        build_model(**{name: matrix})


@pytest.mark.parametrize("attribute", ["row", "col"])
@pytest.mark.parametrize("value", [-1, 10**6])
def test_tabular_rejects_corrupt_sparse_coordinates(attribute, value):
    matrix = to_sparse_rows(TRANSITIONS, sparse.coo_array)
    getattr(matrix, attribute)[3] = value
    with assert_input_error("transition"):
        build_model(transitions=matrix)


@pytest.mark.parametrize(
    "theta", [[1, 2], [1, 2, 3, 4], [[1, 2, 3]] * 2, [1, np.nan, 3], [1, np.inf, 3], "abc", None]
)
def test_solve_rejects_invalid_theta(theta):
    with assert_input_error("theta"):
        build_model().solve(theta)


def test_solve_rejects_overflowing_theta():
    with assert_input_error("finite|overflow|large"):
        _ = build_model().solve([1e308, 1e308, 1e308]).values


# Demonstrations


@parametrize_methods
@pytest.mark.parametrize("step", [0, 2, 3])
@pytest.mark.parametrize("state", [5, -1, 2**40, 1.5, 1e300, np.nan, np.inf])
def test_fit_rejects_invalid_state_index(method, step, state):
    with assert_input_error(f"episode 1, step {step}", "state"):
        fit_episodes(states=replace_entry(STATES, (1, step), state), method=method)


@parametrize_methods
@pytest.mark.parametrize("action", [2, -1, 2**40, 0.5, np.nan, -np.inf])
def test_fit_rejects_invalid_action_index(method, action):
    with assert_input_error("episode 1, step 2", "action"):
        fit_episodes(actions=replace_entry(ACTIONS, (1, 2), action), method=method)


def test_fit_rejects_overflowing_unsigned_index():
    with assert_input_error("episode 1, step 2"):
        fit_episodes(states=replace_entry(STATES.astype(np.uint64), (1, 2), 2**64 - 1))


def test_fit_rejects_labels_for_unlabeled_model():
    with assert_input_error("episode 0, step 0", "home"):
        fit_episodes([["home", "work"]], [[1]])


@parametrize_methods
@pytest.mark.parametrize(
    "transitions", [TRANSITIONS, to_sparse_rows(TRANSITIONS), SUCCESSORS, [TRANSITIONS] * 3]
)
@pytest.mark.parametrize(("index", "step"), [(1, "step [01]"), (3, "step [23]")])
def test_fit_rejects_impossible_transition(method, transitions, index, step):
    with assert_input_error("episode 1", step):
        fit_episodes(
            replace_entry(STATES, (1, index), 0),
            model=build_model(transitions=transitions),
            method=method,
        )


def test_fit_rejects_transition_possible_only_at_other_step():
    with assert_input_error("episode 0", "step [12]"):
        fit_episodes(
            [[0, 1, 2]],
            [[1, 1, 1]],
            model=build_model(transitions=[SUCCESSORS, SUCCESSORS[:, ::-1]]),
        )


@parametrize_methods
@pytest.mark.parametrize(
    "changes",
    [
        {"allowed": replace_entry(np.ones((5, 2), bool), (2, 0), False)},
        {"allowed": replace_entry(np.ones((3, 5, 2), bool), (2, 2, 0), False)},
        {"transitions": replace_entry(SUCCESSORS, (2, 0), -1)},
        {"reference": replace_entry(np.ones((5, 2)), (2, 0), 0)},
    ],
    ids=["mask", "timed mask", "successors", "reference"],
)
def test_fit_rejects_disallowed_action(method, changes):
    with assert_input_error("episode 1, step 2", "action 0", "state 2"):
        fit_episodes(model=build_model(**changes), method=method)


@parametrize_methods
def test_fit_rejects_decision_in_terminal_state(method):
    with assert_input_error("episode 1, step 1", "terminal"):
        fit_episodes(model=build_model(terminal=[3]), method=method)


@pytest.mark.parametrize("first_step", [1, 3, 2**61])
def test_fit_rejects_first_step_that_exceeds_horizon(first_step):
    with assert_input_error("episode 1", "horizon"):
        fit_episodes(first_step=[0, first_step])


def test_error_location_includes_first_step():
    with assert_input_error("episode 1, step 6"):
        fit_episodes(
            replace_entry(STATES, (1, 2), 9), model=build_model(horizon=9), first_step=[0, 4]
        )


@pytest.mark.parametrize(
    ("options", "patterns"),
    [
        ({"states": [], "actions": []}, ["no decisions"]),
        ({"states": [[0]], "actions": [[]]}, ["no decisions"]),
        ({"states": STATES[:0], "actions": ACTIONS[:0]}, ["no decisions"]),
        ({"states": STATES[0], "actions": ACTIONS[0]}, ["episodes"]),
        ({"states": None}, ["states"]),
        ({"states": STATES[:1]}, ["episodes"]),
        ({"states": STATES[..., None].repeat(2, axis=2)}, ["state", "shape"]),
        ({"actions": ACTIONS[..., None].repeat(2, axis=2)}, ["action", "shape"]),
        ({"states": [[0, 1, 2], [4, 3]]}, ["episode 1"]),
        ({"states": [[0, 1, 2], [4, 3, 2, 1, 0]]}, ["episode 1"]),
        ({"states": np.ma.masked_equal(STATES, 1)}, ["masked"]),
        ({"weights": [1]}, ["weights"]),
        ({"weights": [1, -1]}, ["episode 1", "weight"]),
        ({"weights": [1, np.nan]}, ["episode 1", "weight"]),
        ({"weights": [1, np.inf]}, ["episode 1", "weight"]),
        ({"weights": [0, 0]}, ["weight"]),
        ({"first_step": [0, -1]}, ["episode 1", "first_step"]),
        ({"first_step": [0, 0.5]}, ["episode 1", "first_step"]),
        ({"first_step": [0, 0, 0]}, ["first_step"]),
        ({"clusters": [1]}, ["clusters"]),
        ({"clusters": ["a", None]}, ["episode 1", "cluster"]),
        ({"clusters": [1, np.nan]}, ["episode 1", "cluster"]),
    ],
)
def test_fit_rejects_malformed_demonstrations(options, patterns):
    with assert_input_error(*patterns):
        fit_episodes(**options)


# Fit options

DEMONSTRATIONS = simulate_corridor_episodes(40, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("method", value) for value in ("MLE ", "ols", None)],
        *[("errors", value) for value in ("hc3", 1)],
        *[("radius", value) for value in (0, -1, np.nan, "1")],
        *[("penalty", value) for value in (-1, np.nan, np.inf)],
    ],
)
def test_fit_error_names_invalid_option(name, value):
    with assert_input_error(name):
        fastirl.fit(build_model(), DEMONSTRATIONS, **{name: value})


@pytest.mark.parametrize("draws", [0, 1, 2.5])
def test_fit_rejects_invalid_bootstrap_draw_count(draws):
    with assert_input_error("draws"):
        fastirl.fit(build_model(), DEMONSTRATIONS, errors="bootstrap", draws=draws)


@pytest.mark.parametrize("errors", ["hessian", "bhhh"])
def test_minmax_rejects_likelihood_covariance_estimators(errors):
    with assert_input_error(errors, "likelihood|mle"):
        fastirl.fit(build_model(), DEMONSTRATIONS, method="minmax", errors=errors)


def test_fit_rejects_wrong_argument_types():
    with assert_input_error("Demonstrations"):
        fastirl.fit(build_model(), (STATES, ACTIONS))
    with assert_input_error("model"):
        fastirl.fit(DEMONSTRATIONS, build_model())


@pytest.mark.parametrize("level", [0, 1, 95, np.nan])
def test_conf_int_rejects_invalid_level(level):
    with assert_input_error("level"):
        fastirl.fit(build_model(), DEMONSTRATIONS).conf_int(level)


def test_score_validates_demonstrations():
    with assert_input_error("episode 1, step 2"):
        fastirl.fit(build_model(), DEMONSTRATIONS).score(
            Demonstrations(replace_entry(STATES, (1, 2), 9), ACTIONS)
        )


# Valid input in every layout


def make_inputs(form="dense"):
    """Return fresh arrays for every argument; each number is exact in single precision."""
    transitions = replace_entry(TRANSITIONS, (0, 0), 0)
    arguments = {
        "transitions": transitions,
        "features": FEATURES.copy(),
        "terminal": np.zeros(5, bool),
        "allowed": replace_entry(np.ones((5, 2), bool), (0, 0), False),
        "start": np.array([0.25, 0.125, 0.25, 0.125, 0.25]),
        "reference": np.array([0.5, 1.5]),
        "offset": np.arange(10).reshape(5, 2) / 8,
    }
    arguments |= {
        "dense": {},
        "sparse": {
            "transitions": to_sparse_rows(transitions),
            "features": to_sparse_rows(FEATURES),
        },
        "successors": {"transitions": SUCCESSORS.copy(), "features": copy.deepcopy(NAMED_FEATURES)},
        "timed": {
            "transitions": [transitions.copy() for _ in range(3)],
            "features": np.stack([FEATURES] * 3),
        },
    }[form]
    demonstrations = simulate_corridor_episodes(200, 3, slip=0)
    is_valid = ~((demonstrations.states[:, :3] == 0) & (demonstrations.actions == 0)).any(axis=1)
    episode_arguments = {
        "states": demonstrations.states[is_valid],
        "actions": demonstrations.actions[is_valid],
        "weights": 1.0 + np.arange(is_valid.sum()) % 3,
        "first_step": np.zeros(is_valid.sum(), int),
        "clusters": np.arange(is_valid.sum()) % 20,
    }
    return arguments, episode_arguments


def list_arrays(value):
    if isinstance(value, np.ndarray):
        return [value]
    if sparse.issparse(value):
        return [value.data, value.indices, value.indptr]
    parts = value.values() if isinstance(value, dict) else value
    return [array for part in parts for array in list_arrays(part)]


def compute_results(model, demonstrations):
    fit = fastirl.fit(model, demonstrations)
    return np.r_[fit.theta, fit.se, fit.solution.objective, fit.solution.policy.ravel()]


def compute_results_from_inputs(arguments, episode_arguments):
    return compute_results(Tabular(**arguments, horizon=3), Demonstrations(**episode_arguments))


parametrize_forms = pytest.mark.parametrize("form", ["dense", "sparse", "successors", "timed"])


@parametrize_forms
def test_input_arrays_are_not_mutated(form):
    inputs = make_inputs(form)
    compute_results_from_inputs(*inputs)
    for after, before in zip(list_arrays(inputs), list_arrays(make_inputs(form)), strict=True):
        np.testing.assert_array_equal(after, before)
        assert after.flags.writeable


@parametrize_forms
def test_input_arrays_are_copied(form):
    arguments, episode_arguments = make_inputs(form)
    built = Tabular(**arguments, horizon=3), Demonstrations(**episode_arguments)
    for array in list_arrays([arguments, episode_arguments]):
        array[...] = 7
    assert_allclose(compute_results(*built), compute_results_from_inputs(*make_inputs(form)), 1e-12)


def test_solve_copies_theta():
    theta = np.ones(3)
    solution = build_model().solve(theta)
    theta[:] = 7
    assert_allclose(solution.values, build_model().solve(np.ones(3)).values)


@parametrize_forms
def test_read_only_arrays_are_accepted(form):
    inputs = make_inputs(form)
    for array in list_arrays(inputs):
        array.flags.writeable = False
    assert_allclose(
        compute_results_from_inputs(*inputs), compute_results_from_inputs(*make_inputs(form)), 1e-12
    )


def narrow_dtype(array, integer_dtype):
    return array.astype({"f": np.float32, "i": integer_dtype, "b": bool}[array.dtype.kind])


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "float32 and int8": lambda array: narrow_dtype(array, np.int8),
    "float32 and uint8": lambda array: narrow_dtype(array, np.uint8),
    "float32 and uint64": lambda array: narrow_dtype(array, np.uint64),
}


@pytest.mark.parametrize("form", ["dense", "successors", "timed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fit_is_invariant_to_layout_and_dtype(form, layout):
    def convert_layout(value):
        if isinstance(value, dict):
            return {name: convert_layout(part) for name, part in value.items()}
        return [*map(convert_layout, value)] if isinstance(value, list) else LAYOUTS[layout](value)

    assert_allclose(
        compute_results_from_inputs(*map(convert_layout, make_inputs(form))),
        compute_results_from_inputs(*make_inputs(form)),
        1e-10,
    )


def test_nested_lists_and_integral_floats_are_accepted():
    arguments, episode_arguments = make_inputs()
    list_arguments = {
        name: array.tolist() for name, array in arguments.items() if name != "transitions"
    }
    float_arguments = {
        name: array.astype(float).tolist() for name, array in episode_arguments.items()
    }
    assert_allclose(
        compute_results_from_inputs(arguments | list_arguments, float_arguments),
        compute_results_from_inputs(arguments, episode_arguments),
        1e-12,
    )


def test_int8_indices_do_not_overflow():
    transitions, features = make_corridor_arrays(120)
    model = Tabular(transitions, features, horizon=150, start=np.full(120, 1 / 120))
    demonstrations = model.solve([0.05, 0.1, -0.5]).simulate(30, seed=0)
    int8_demonstrations = Demonstrations(
        demonstrations.states.astype(np.int8), demonstrations.actions.astype(np.int8)
    )
    assert_allclose(
        compute_results(model, int8_demonstrations), compute_results(model, demonstrations), 1e-12
    )


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csr_matrix])
def test_every_sparse_format_is_accepted(form, sparse_class):
    model = build_model(
        transitions=to_sparse_rows(TRANSITIONS, sparse_class).asformat(form),
        features=to_sparse_rows(FEATURES, sparse_class).asformat(form),
    )
    assert_allclose(
        compute_results(model, DEMONSTRATIONS), compute_results(build_model(), DEMONSTRATIONS), 1e-8
    )


def test_noncanonical_sparse_matrix_is_accepted_and_not_mutated():
    indices = np.tile(np.arange(5)[::-1], 20)
    half_probabilities = np.tile(TRANSITIONS.reshape(10, 5)[:, ::-1] / 2, 2).ravel()
    noncanonical = sparse.csr_array(
        (half_probabilities.copy(), indices.copy(), 10 * np.arange(11)), shape=(10, 5)
    )
    assert_allclose(
        compute_results(build_model(transitions=noncanonical), DEMONSTRATIONS),
        compute_results(build_model(), DEMONSTRATIONS),
        1e-8,
    )
    np.testing.assert_array_equal(noncanonical.indices, indices)
    np.testing.assert_array_equal(noncanonical.data, half_probabilities)
    with assert_input_error("episode 1"):
        fit_episodes(replace_entry(STATES, (1, 3), 4), model=build_model(transitions=noncanonical))


def test_row_rounding_does_not_accumulate_for_discount_near_one():
    rounded = TRANSITIONS * (1 + 5e-7 * np.sin(np.arange(10)).reshape(5, 2, 1))
    exact, approximate = (
        Tabular(transitions, FEATURES, discount=0.9999).solve([1, 1, 1])
        for transitions in (TRANSITIONS, rounded)
    )
    assert_allclose(approximate.values, exact.values)


@pytest.mark.parametrize("fill_value", [0.0, 7.0, np.nan])
@pytest.mark.parametrize("form", [np.array, to_sparse_rows], ids=["dense", "sparse"])
def test_terminal_and_disallowed_transition_rows_are_ignored(form, fill_value):
    options = {"terminal": [4], "allowed": replace_entry(np.ones((5, 2), bool), (0, 0), False)}
    filled = form(replace_entry(replace_entry(TRANSITIONS, (0, 0), fill_value), 4, fill_value))
    expected = build_model(**options).solve([1, 1, 1]).values
    assert_allclose(build_model(transitions=filled, **options).solve([1, 1, 1]).values, expected)


@parametrize_methods
def test_empty_episodes_do_not_change_estimate(method):
    padded = fit_episodes(
        [[], *DEMONSTRATIONS.states, [2]], [[], *DEMONSTRATIONS.actions, []], method=method
    )
    assert_allclose(
        padded.theta, fastirl.fit(build_model(), DEMONSTRATIONS, method=method).theta, 1e-7
    )
