"""A tabular spec whose transitions are estimated from demonstrations, by relative frequencies."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastirl.data.horizons import check_within_horizon
from fastirl.data.recordings import infer_terminations
from fastirl.demonstrations import Demonstrations, read_demonstrations
from fastirl.mdp.space import MdpSpace
from fastirl.models.tabular.binding import build_loss, check_start_transitions
from fastirl.models.tabular.building.arrays import check_table_size, validate_horizon
from fastirl.models.tabular.building.assembly import (
    assemble_spec,
    build_allowed_mask,
    is_feature_table,
    name_expressions,
)
from fastirl.models.tabular.building.estimation_note import format_estimation_note
from fastirl.models.tabular.building.exogenous import (
    apply_exogenous_columns,
    build_factored_frequencies,
)
from fastirl.models.tabular.building.feature_table import FeatureTable, resolve_allowed
from fastirl.models.tabular.building.formulas import EvaluatedFeatures
from fastirl.models.tabular.building.space_inference import infer_space
from fastirl.models.tabular.building.structure import (
    FREE,
    ExogenousIndex,
    split_structure,
    validate_structure,
)
from fastirl.models.tabular.building.transition_counts import TransitionCounter, TransitionTerms
from fastirl.models.tabular.factored_frequencies import FactoredFrequencies
from fastirl.models.tabular.first_stage import attach_first_stage
from fastirl.models.tabular.fitting.episodes import check_terminations, get_early_terminations
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.models.tabular.options import (
    EstimationOptions,
    FeatureSource,
    ReaderOptions,
    check_option_names,
    to_label_list,
)
from fastirl.models.tabular.spec import FirstStageEstimate, TabularSpec, UnknownTransitions
from fastirl.models.tabular.state_columns import StateColumns, TransitionEntries
from fastirl.utils.arrays import Bools, Floats, Ints, validate_option
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import TableLike

_UNOBSERVED_PAIR_MESSAGE = (
    "the demonstrations never show its next state, and any guess would bias the fit. Give the "
    "actions a `structure` ('increment' or 'reset'), exclude the pair with `allowed`, list the "
    "state in `terminal` if episodes end there, merge states, or assume that such a pair leaves "
    "the state unchanged, with unseen='stay'; intervals then widen to allow for other transitions. "
    "If the state is a measurement, use ModelFree (--model-free), which needs no transitions."
)
_UNOBSERVED_GROUP_MESSAGE = (
    " An action with a structure needs an observed transition in each group of states that has its "
    "own distribution; by=[] assumes one distribution for all."
)
# These options also apply to a table of features.
_FEATURE_READER_OPTIONS = ("encoding", "decimal", "next_state")


def build_from_demonstrations(
    demonstrations: Demonstrations | TableLike, features: FeatureSource, options: EstimationOptions
) -> TabularSpec:
    """Return the spec that `Tabular.from_demonstrations` documents."""
    state_names = validate_column_names(options.get("state", "state"))
    has_table = is_feature_table(name_expressions(features), state_names)
    episodes, increments = load_demonstrations(demonstrations, options, has_feature_table=has_table)
    return estimate_spec(episodes, increments, features, options)


def estimate_spec(
    episodes: Demonstrations,
    increments: Floats | None,
    features: object,
    options: EstimationOptions,
) -> TabularSpec:
    """Return the spec for the results of `load_demonstrations`."""
    source = name_expressions(features)
    unseen = validate_option(options.get("unseen", "refuse"), "unseen", ("refuse", "stay"))
    state_names = validate_column_names(options.get("state", "state"))
    if (horizon := validate_horizon(options.get("horizon"))) is not None:
        check_within_horizon(horizon, episodes)
    elif options.get("by_step"):
        raise InputError("by_step needs a horizon. Give one, or pool the steps.")
    columns = StateColumns(
        MdpSpace(Labels([]), Labels([]), horizon),
        state_names,
        options.get("action", "action"),
        options.get("step", "step"),
        episodes.origin,
    )
    if is_feature_table(source, state_names):
        source = FeatureTable(source, state_names, options.get("encoding"), options.get("decimal"))
    columns = replace(columns, space=infer_space(episodes, source, columns, options))
    check_table_size(*columns.space.shape)
    counter = _create_counter(episodes, increments, columns, options)
    allowed = resolve_allowed(options.get("allowed"), source, columns)
    is_allowed = build_allowed_mask(allowed, columns)

    terms, is_unobserved = _count_terms(counter, is_allowed)
    termination_error = _find_termination_error(counter, terms, is_unobserved.shape)
    if termination_error and options.get("discount") != 0:
        raise termination_error
    is_terminal = counter.is_terminal
    must_terminate = horizon is None and options.get("discount", 1) == 1 and bool(is_terminal.any())
    is_visited = np.bincount(counter.state_indices, minlength=len(is_terminal)) > 0
    is_assumed = is_unobserved & (unseen == "stay") & (is_visited | (not must_terminate))[:, None]
    terminal_state = int(is_terminal.argmax()) if must_terminate else None
    terms = _add_placeholder_terms(terms, is_unobserved, is_assumed, terminal_state)

    if counter.exogenous_index:
        frequencies = build_factored_frequencies(terms, episodes)
    else:
        frequencies = terms.estimate_frequencies(episodes)
    entries = TransitionEntries(
        terms.rows, terms.next_states, frequencies.term_probabilities, counter.is_time_varying
    )
    spec, evaluated = assemble_spec(
        columns,
        entries,
        source,
        is_terminal,
        is_allowed,
        options,
        names=options.get("names"),
        next_state=options.get("next_state"),
    )
    estimate = FirstStageEstimate(
        episodes,
        _attach_data_indices(frequencies, entries, spec, evaluated),
        format_estimation_note(counter, terms, frequencies, int(is_assumed.sum())),
    )
    has_groups = any(counter.grouping_columns.values())
    unknown = UnknownTransitions(
        is_unobserved & ~is_assumed,
        _UNOBSERVED_PAIR_MESSAGE + _UNOBSERVED_GROUP_MESSAGE * has_groups,
    )
    if termination_error:  # at discount 0; any later use of the transitions must raise it
        unknown = UnknownTransitions(
            np.broadcast_to(~is_terminal[:, None], is_unobserved.shape).copy(),
            f"its transitions cannot be estimated. {termination_error}",
        )
    spec = attach_first_stage(replace(spec, unknown_transitions=unknown), estimate)
    build_loss(spec, episodes, "mle")  # validates the episodes against the model
    check_start_transitions(spec)
    return spec


def load_demonstrations(
    source: Demonstrations | TableLike, options: EstimationOptions, *, has_feature_table: bool
) -> tuple[Demonstrations, Floats | None]:
    """Return the episodes, and the increment column's value at each of their states, if any."""
    check_option_names(options, EstimationOptions.__optional_keys__)
    increment = options.get("increment")
    reader_options: dict[str, Any] = {
        key: value for key, value in options.items() if key in ReaderOptions.__optional_keys__
    }
    if not isinstance(source, Demonstrations):
        return read_demonstrations(
            source,
            increment,
            state=options.get("state", "state"),
            action=options.get("action", "action"),
            step=options.get("step", "step"),
            **reader_options,
        )
    unused = [
        key for key in reader_options if not (has_feature_table and key in _FEATURE_READER_OPTIONS)
    ]
    if unused or increment is not None:
        raise InputError(
            f"{next(iter(unused), 'increment')} is an option for reading a table, but these are "
            "Demonstrations already. Pass the table itself, or omit the option."
        )
    if source.is_population:
        raise InputError(
            "Demonstrations from a policy have no observed transitions. Simulate episodes instead."
        )
    return source, None


def _create_counter(
    episodes: Demonstrations,
    increments: Floats | None,
    columns: StateColumns,
    options: EstimationOptions,
) -> TransitionCounter:
    """Return the counter, with the terminal states from the options and the episodes' flags."""
    by_action, exogenous_names = split_structure(options.get("structure"), columns.state_names)
    structure_codes = validate_structure(by_action, columns)
    if structure_codes.any() and columns.state_names[0] in exogenous_names:
        raise InputError(
            f"structure makes {columns.state_names[0]!r} exogenous, but increments and resets "
            "change it, as the first state column. List the column that they change first in "
            "`state`."
        )
    is_terminal = columns.resolve_terminal(options.get("terminal"))
    is_shared = options.get("shared", False) or options.get("increment") is not None
    if (is_shared or options.get("by")) and not structure_codes.any():
        raise InputError(
            "Increments need a `structure` that says which actions add them, such as "
            "{'keep': 'increment', 'replace': 'reset'}."
        )
    counter = TransitionCounter(
        episodes,
        columns,
        structure_codes,
        is_terminal,
        is_time_varying=options.get("by_step", False),
        is_shared=is_shared,
        increments=increments,
        requested_grouping=_validate_grouping(options.get("by"), columns),
        exogenous_index=ExogenousIndex(columns, exogenous_names) if exogenous_names else None,
    )
    flagged = infer_terminations(episodes, counter.state_indices)
    if flagged.terminated is None:
        return counter
    _check_final_states(flagged, flagged.terminated, columns.space.horizon)
    is_terminal = is_terminal | _infer_terminal_states(
        flagged, counter.state_indices, columns.space
    )
    check_terminations(flagged, counter.state_indices, ~is_terminal, columns.space.horizon)
    return replace(counter, is_terminal=is_terminal)


def _validate_grouping(by: object, columns: StateColumns) -> tuple[str, ...] | None:
    """Return the state columns that the option `by` names; None if it is not given."""
    if by is None:
        return None
    names = () if by is False else tuple(dict.fromkeys(map(str, to_label_list(by))))
    for name in names:
        if name not in columns.state_names[1:]:
            raise InputError(
                f"by names {name!r}, which is not one of the state columns after the first: "
                f"{list(columns.state_names[1:])}. Correct the name, or append the column to "
                "`state`."
            )
    return names


def _check_final_states(episodes: Demonstrations, terminated: Bools, horizon: int | None) -> None:
    """Reject a termination whose final state is unobserved, since it cannot be counted."""
    is_early = episodes.first_step + episodes.lengths != horizon
    if len(invalid := np.flatnonzero(terminated & is_early & ~episodes.has_final_state)):
        raise InputError(
            f"In {episodes.format_episode(invalid[0])}, `terminated` is true, but there is no "
            "final state, which estimated transitions need. Add one in which no action is taken, "
            "as a last row or a next_state, or pass terminated=False to treat it as censored."
        )


def _infer_terminal_states(episodes: Demonstrations, state_indices: Ints, space: MdpSpace) -> Bools:
    """Return the states, (S,), that occur only as the final state of a terminated episode."""
    state_count = len(space.states)
    final_states = state_indices[get_early_terminations(episodes, space.horizon)]
    unflagged_states = np.delete(state_indices, get_early_terminations(episodes, None))
    is_final = np.bincount(final_states, minlength=state_count) > 0
    return is_final & (np.bincount(unflagged_states, minlength=state_count) == 0)


def _count_terms(counter: TransitionCounter, is_allowed: Bools) -> tuple[TransitionTerms, Bools]:
    """Return the terms of the allowed pairs, and the pairs, (T or 1, S, A), that have none."""
    is_terminal = counter.is_terminal
    is_used = is_allowed & ~is_terminal[:, None]
    if counter.is_time_varying:
        is_used = np.broadcast_to(is_used, counter.state_columns.space.shape)
    else:
        is_used = is_used.max(axis=0, keepdims=True)
    terms = counter.build_terms(is_used)
    if counter.increments is not None:
        counter.check_increment_column(terms)
    if counter.exogenous_index:
        terms = apply_exogenous_columns(terms, counter, counter.exogenous_index)
    has_no_terms = np.bincount(terms.rows, minlength=is_used.size) == 0
    return terms, is_used & has_no_terms.reshape(is_used.shape)


def _find_termination_error(
    counter: TransitionCounter, terms: TransitionTerms, shape: tuple[int, ...]
) -> InputError | None:
    """Return the error for missing final states that bias the terms of a (T or 1, S, A) table."""
    if not counter.is_terminal.any():
        return None
    terminal_counts = np.bincount(
        terms.rows, counter.is_terminal[terms.next_states], np.prod(shape)
    )
    can_terminate = terminal_counts.reshape(shape).any(axis=0)
    try:
        counter.check_final_states_recorded(can_terminate | (counter.structure_codes == FREE))
    except InputError as error:
        return error
    return None


def _add_placeholder_terms(
    terms: TransitionTerms, is_unobserved: Bools, is_assumed: Bools, terminal_state: int | None
) -> TransitionTerms:
    """Give each unobserved pair a self-transition or, unless assumed, one to `terminal_state`."""
    rows = np.flatnonzero(is_unobserved)
    next_states = rows // is_unobserved.shape[2] % is_unobserved.shape[1]
    if terminal_state is not None:
        next_states = np.where(is_assumed.ravel()[rows], next_states, terminal_state)
    return terms._replace(
        rows=np.append(terms.rows, rows),
        next_states=np.append(terms.next_states, next_states),
        term_outcomes=np.concatenate(
            [terms.term_outcomes, np.zeros((len(rows), *terms.term_outcomes.shape[1:]), np.int64)]
        ),
    )


def _attach_data_indices(
    frequencies: TransitionFrequencies,
    entries: TransitionEntries,
    spec: TabularSpec,
    evaluated: EvaluatedFeatures,
) -> TransitionFrequencies:
    """Return the frequencies with only the terms that the spec stores, and their indices in it."""
    stored, state_count = spec.dynamics.transitions, len(spec.space.states)
    row_lengths = np.diff(stored.offsets.astype(np.int64))
    stored_keys = np.repeat(np.arange(len(row_lengths)), row_lengths) * state_count + stored.columns
    is_stored = row_lengths[entries.rows] > 0
    keys = (entries.rows * state_count + entries.next_states)[is_stored]
    arrival_values = np.zeros((len(keys), len(spec.arrival_features)))
    for column, (index, by_state) in enumerate(spec.arrival_features.items()):
        name = spec.names[index]
        if by_state is not None:
            values = by_state[entries.next_states]
        elif (values := evaluated.transition_values.get(name)) is None:
            raise InputError(
                f"Feature {name!r} depends on both the step and the next state, so the standard "
                "errors cannot include the error of transitions that are pooled over steps. Drop "
                "one, or pass by_step=True."
            )
        arrival_values[:, column] = values[is_stored] / spec.temperature
    if evaluated.offset_uses_next_state:
        raise InputError(
            "offset depends on the next state, so with estimated transitions it is not known. "
            "Make it a feature."
        )
    if isinstance(frequencies, FactoredFrequencies):
        frequencies = frequencies.select_terms(is_stored)
    else:
        frequencies = replace(frequencies, term_outcomes=frequencies.term_outcomes[is_stored])
    return replace(
        frequencies,
        data_indices=np.searchsorted(stored_keys, keys),
        arrival_feature_indices=np.array(list(spec.arrival_features), np.int64),
        arrival_feature_values=arrival_values,
    )
