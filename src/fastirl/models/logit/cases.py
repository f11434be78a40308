"""Observed or simulated choices as demonstrations, and their matching to a model's choice sets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self, override

import numpy as np
import pandas as pd

from fastirl.data.covariates import Covariates
from fastirl.data.definition import restore_episodes
from fastirl.data.episodes import Episodes
from fastirl.data.ragged import RaggedArray
from fastirl.data.weights import WEIGHT_COLUMNS
from fastirl.demonstrations import Demonstrations
from fastirl.models.logit.spec import ChoiceSets, LogitSpec, allocate_features
from fastirl.utils.arrays import Array, Ints, concatenate_ranges, find_first_true
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
lazy from fastirl.models.logit import features as formulas


class Cases(Demonstrations):
    """Episodes of one decision each. They keep their alternatives, so any fit can score them."""

    episode_noun = "case"
    spec: LogitSpec
    chosen_rows: Ints

    @classmethod
    def from_choices(cls, spec: LogitSpec, chosen_rows: Ints, cases: Ints | None = None) -> Self:
        """Return a choice in each case, with its weight and cluster; or in a sample of `cases`."""
        sets, offsets = spec.sets, np.arange(len(chosen_rows) + 1)
        states = RaggedArray(offsets[:-1] if cases is None else cases, offsets, sets.cases)
        actions = RaggedArray(sets.action_indices[chosen_rows], offsets, sets.actions)
        if cases is None:
            clusters = sets.clusters
            if clusters is not None and clusters.dtype == object:
                clusters = pd.Categorical(clusters)  # the reader has checked their spelling
            result = cls(
                states,
                actions,
                weights=sets.weights,
                weight_type=sets.weight_type,
                clusters=clusters,
                names=sets.cases.array,
            )
        else:
            result = cls(states, actions)
        result.covariates = frozendict(
            {name: values[states.entries] for name, values in sets.covariates.items()}
        )
        result.spec, result.chosen_rows = spec, chosen_rows
        return result

    def __repr__(self) -> str:
        return f"Cases({len(self):,} choices among {len(self.spec.sets.actions):,} actions)"

    @override
    def list_covariate_names(self) -> list[str]:
        return list(dict.fromkeys([*self.covariates, *self.spec.columns.names]))

    @override
    def require_covariates(self, names: Sequence[str]) -> Covariates:
        """Return case-level columns, which need not have been listed as covariates."""
        spec, cases = self.spec, self.state_sequences.entries
        return frozendict(
            {
                name: self.covariates[name]
                if name in self.covariates
                else read_case_column(spec, name)[cases]
                for name in names
            }
        )

    @override
    def to_table(self) -> pd.DataFrame:
        """Return a row for each available alternative, which `Logit.from_table` reads."""
        sets, cases = self.spec.sets, self.state_sequences.entries
        rows = concatenate_ranges(sets.offsets[cases], sets.sizes[cases])
        episodes = np.arange(len(self)).repeat(sets.sizes[cases])
        columns = {
            "case": episodes if self.names is None else self.names[episodes],
            sets.action_name: sets.actions.array[sets.action_indices[rows]],
            "chosen": (rows == self.chosen_rows[episodes]).astype(int),
        }
        if (self.given_weights != 1).any():
            columns[WEIGHT_COLUMNS[self.weight_type]] = self.given_weights[episodes]
        if (clusters := self.labeled_clusters) is not None:
            columns["cluster"] = clusters[episodes]
        for name, values in self.spec.columns.arrays.items():
            columns.setdefault(name, values[rows])
        return pd.DataFrame(columns)

    @override
    def definition(self) -> dict[str, object]:
        return super().definition() | {"choice_sets": self.spec}

    @classmethod
    @override
    def from_definition(cls, definition: Mapping[str, object]) -> Self:
        arguments = dict(definition)
        spec, result = arguments.pop("choice_sets"), restore_episodes(cls, arguments)
        if not isinstance(spec, LogitSpec) or (result.lengths != 1).any():
            raise InputError("The saved cases do not each have one choice set.")
        cases, result.chosen_rows = _look_up_choices(spec.sets, result)
        result.state_sequences = RaggedArray(cases, np.arange(len(cases) + 1), spec.sets.cases)
        result.spec = spec
        return result


def read_case_column(spec: LogitSpec, name: str) -> Array:
    """Return each case's value of a column that must be constant within it."""
    values = spec.columns.read(name)
    if (is_varying := spec.sets.find_varying_rows(values)).any():
        (row,) = find_first_true(is_varying)
        raise InputError(
            f"In {spec.format_location(row)}, {name} differs from the other rows of its case. A "
            "covariate has one value for each case: correct the row, or use another column."
        )
    return values[spec.sets.offsets[:-1]]


def locate_choices(spec: LogitSpec, episodes: Episodes) -> tuple[LogitSpec, Ints, Ints]:
    """Return the spec in which `episodes` were observed, and each decision's case and row.

    It has the features of `spec`. `Cases` from another table bring their own choice sets.
    """
    if not isinstance(episodes, Cases):
        return spec, *_look_up_choices(spec.sets, episodes)
    if episodes.spec.sets is not spec.sets or episodes.spec.columns is not spec.columns:
        spec = _transfer_features(spec, episodes.spec)
    return spec, episodes.state_sequences.entries, episodes.chosen_rows


def _transfer_features(spec: LogitSpec, other: LogitSpec) -> LogitSpec:
    """Return the features of `spec` for the choice sets of `other`."""
    if spec.formula is not None and {*formulas.list_input_columns(spec)} <= {*other.columns.names}:
        other = replace(other, formula=spec.formula)
        other = formulas.evaluate_formula(other, spec.basis, spec.names)
    elif _is_same_sample(spec, other):
        return spec
    else:
        other = formulas.rebase_spec(other, spec.names)
    if absent := [name for name in spec.names if name not in other.names]:
        raise InputError(
            f"These cases lack the model's feature {absent[0]!r}. Read them with the model's "
            "formula, from a table with the same columns."
        )
    for index, name in enumerate(other.names):
        if name not in spec.names and (is_nonzero := other.features[:, index] != 0).any():
            raise InputError(
                f"In {other.format_location(find_first_true(is_nonzero)[0])}, the feature {name!r} "
                "is not 0, but the model has no coefficient for it. Correct the label or the "
                "formula, or fit again with data that have this feature."
            )
    if other.names == spec.names:
        return other
    features = allocate_features(len(other.features), len(spec.names))
    features[:, : len(spec.names)] = other.features[:, [*map(other.names.index, spec.names)]]
    return replace(other, features=features, names=spec.names)


def _is_same_sample(spec: LogitSpec, other: LogitSpec) -> bool:
    """Return whether two specs have the same choice sets, choices and common features."""
    sets, other_sets = spec.sets, other.sets
    pairs = [
        (sets.offsets, other_sets.offsets),
        (sets.cases.array, other_sets.cases.array),
        (sets.actions.array, other_sets.actions.array),
        (sets.action_indices, other_sets.action_indices),
        (np.asarray(spec.chosen_rows), np.asarray(other.chosen_rows)),
        *(
            (spec.features[:, index], other.features[:, other.names.index(name)])
            for index, name in enumerate(spec.names)
            if name in other.names
        ),
    ]
    return all(np.array_equal(*pair) for pair in pairs)


def _look_up_choices(sets: ChoiceSets, episodes: Episodes) -> tuple[Ints, Ints]:
    """Return the case and the row of each decision, given states that are the cases' labels."""
    if episodes.is_out_of_core or episodes.has_final_state.any():
        raise InputError(
            "A Logit model takes one case and one action for each decision, in memory. Use the "
            "model's `demonstrations`."
        )
    cases = _find_indices(episodes, episodes.state_sequences, sets.cases, "case")
    actions = _find_indices(episodes, episodes.action_sequences, sets.actions, "action")
    keys = sets.case_indices * len(sets.actions) + sets.action_indices
    requested = cases * len(sets.actions) + actions
    rows = np.minimum(np.searchsorted(keys, requested), len(keys) - 1)
    if (is_unavailable := keys[rows] != requested).any():
        (index,), sequences = find_first_true(is_unavailable), episodes.action_sequences
        raise InputError(
            f"In {episodes.format_location(sequences, index)}, the action "
            f"{sequences.format_entry(index)} is not available in case {sets.cases[cases[index]]!r}"
            ". Correct the action, or the table of alternatives."
        )
    return cases, rows


def _find_indices(episodes: Episodes, sequences: RaggedArray, labels: Labels, kind: str) -> Ints:
    if sequences.entries.ndim != 1:
        raise InputError(f"Each {kind} is a vector. Give the labels of the model's {kind}s.")
    if sequences.labels is labels:
        return sequences.entries
    distinct, codes = np.unique(sequences.entries, return_inverse=True)
    distinct = distinct if sequences.labels is None else sequences.labels.array[distinct]
    indices = labels.find_indices(distinct)[codes]
    if (indices < 0).any():
        (index,) = find_first_true(indices < 0)
        raise InputError(
            f"In {episodes.format_location(sequences, index)}, {sequences.format_entry(index)} is "
            f"not one of the model's {kind}s. Use the `demonstrations` of a Logit model."
        )
    return indices
