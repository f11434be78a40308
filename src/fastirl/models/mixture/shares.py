"""The covariates of a mixture's shares: a formula over each person's first episode."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
lazy import pandas as pd

from fastirl.base.feature_basis import Basis
from fastirl.data.covariates import (
    Covariates,
    concatenate_covariates,
    find_covariate_groups,
    validate_covariates,
)
from fastirl.data.episodes import Episodes
from fastirl.data.people import People
from fastirl.data.pooled import PooledEpisodes
from fastirl.utils.arrays import Floats, find_first_true, validate_numeric
from fastirl.utils.compound_labels import to_operand_array
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import to_python_label
lazy from fastirl.formulas.design_matrix import Formula


@dataclass(frozen=True, eq=False)
class ShareFormula:
    """A formula with p features, and its values at the U distinct inputs of the fitted people.

    Refits look the values up, and so does a saved fit, whose formula is never evaluated.
    """

    text: str
    names: tuple[str, ...]
    basis: Basis
    inputs: Covariates
    """The columns that the formula reads, each (U,)."""
    values: Floats
    """(U, p)."""
    state_names: tuple[str, ...]
    """The names of the state's columns, for episodes that do not record them."""
    is_trusted: bool = True
    """False if `text` was read from a file."""

    @classmethod
    def from_people(cls, text: str, people: People) -> Self:
        """Derive the features and their basis from `people`."""
        episodes = people.episodes
        first_set = episodes.input_sets[0] if isinstance(episodes, PooledEpisodes) else episodes
        state_names = tuple(first_set.state_names or ["state"])
        available = list_first_columns(episodes, state_names)
        if not available:
            raise InputError(
                f"shares={text!r} needs columns, but the demonstrations have no covariates. Read "
                "them with `covariates=[...]`."
            )
        formula = Formula(text, available)
        columns = read_person_columns(people, formula.input_columns, state_names)
        formula.check_labels(columns)
        design = formula.build_design(columns, {})
        values = design.select_features(
            design.names, lambda row: people.episodes.format_episode(people.first_episodes[row])
        )
        rows = find_covariate_groups([*columns.values()], len(people))[1]
        inputs = {name: column[rows] for name, column in columns.items()}
        return cls(text, tuple(design.names), design.basis, inputs, values[rows], state_names)

    def build_design(self, people: People) -> Floats:
        """Return the features of any `people`, (G, p)."""
        columns = read_person_columns(people, list(self.inputs), self.state_names)
        known = pd.MultiIndex.from_arrays([*self.inputs.values()])
        rows = known.get_indexer(pd.MultiIndex.from_arrays([*columns.values()]))
        if (rows >= 0).all():
            return self.values[rows]

        def format_person(row: int) -> str:
            return people.episodes.format_episode(people.first_episodes[row])

        if self.is_trusted:
            design = Formula(self.text, list(columns)).build_design(columns, self.basis)
            return design.select_features(self.names, format_person)
        plain = {"constant": np.ones(len(people)), **columns}
        if all(name in plain and plain[name].dtype != object for name in self.names):
            return np.column_stack([plain[name] for name in self.names]).astype(float)
        (row,) = find_first_true(rows < 0)
        cells = ", ".join(f"{name}={to_python_label(columns[name][row])!r}" for name in columns)
        raise InputError(
            f"In {format_person(row)}, the shares need {cells}, which no fitted person had. The "
            "formula in a saved fit is not evaluated: fit the model again to score this person."
        )

    def attach_covariates(self, episodes: Episodes) -> Episodes:
        """Return `episodes` with the inputs among their `covariates`, which a saved fit keeps."""
        unlisted = {*episodes.list_covariate_names()} - episodes.covariates.keys()
        if not (names := [name for name in self.inputs if name in unlisted]):
            return episodes
        covariates = frozendict({**episodes.covariates, **episodes.require_covariates(names)})
        return copy.replace(episodes, covariates=covariates)

    def to_definition(self) -> dict[str, object]:
        """Return plain data for `from_definition`."""
        return {
            "text": self.text,
            "names": [*self.names],
            "inputs": dict(self.inputs),
            "values": self.values,
            "state_names": [*self.state_names],
        }

    @classmethod
    def from_definition(cls, definition: Mapping[str, object]) -> Self:
        """Validate the result of `to_definition`, as read from a file."""
        names, state_names, inputs = (definition[key] for key in ("names", "state_names", "inputs"))
        if not (
            isinstance(names, list) and isinstance(state_names, list) and isinstance(inputs, dict)
        ):
            raise InputError("The formula of the shares lacks its names or its inputs.")
        values = validate_numeric(definition["values"], "values").reshape(-1, len(names))
        columns = {
            str(name): pd.Categorical(column) if np.asarray(column).dtype == object else column
            for name, column in inputs.items()
        }
        return cls(
            str(definition["text"]),
            tuple(map(str, names)),
            {},
            validate_covariates(columns, len(values), "row {}".format),
            values.astype(float),
            tuple(map(str, state_names)),
            is_trusted=False,
        )


def list_first_columns(episodes: Episodes, state_names: tuple[str, ...]) -> list[str]:
    """Return the names of the covariates, and those of the state: by default `state_names`."""
    names = [*episodes.list_covariate_names(), *_read_first_states(episodes, state_names)]
    return list(dict.fromkeys(names))


def _read_first_states(episodes: Episodes, state_names: tuple[str, ...]) -> Covariates:
    """Return the columns of each episode's first state, each (n,)."""
    if isinstance(episodes, PooledEpisodes):
        parts = [_read_first_states(subset, state_names) for subset in episodes.input_sets]
        return concatenate_covariates(parts)
    names, sequences = episodes.state_names or state_names, episodes.state_sequences
    entries = sequences.entries[np.minimum(sequences.offsets[:-1], sequences.entry_count - 1)]
    if sequences.labels is None:
        columns = list(entries.reshape(len(entries), -1).T)
    else:
        codes, rows = np.unique(entries, return_inverse=True)
        labels = (sequences.labels[code] for code in codes)
        cells = [label if isinstance(label, tuple) else (label,) for label in labels]
        columns = [to_operand_array(column)[rows] for column in zip(*cells, strict=False)]
    return dict(zip(names, columns, strict=True)) if len(names) == len(columns) else {}


def read_person_columns(
    people: People, names: list[str], state_names: tuple[str, ...]
) -> Covariates:
    """Return the columns `names` at each person's first episode, (G,)."""
    episodes, indices = people.episodes, people.groups.segment_episodes
    is_covariate = set(names) <= {*episodes.list_covariate_names()}
    states = {} if is_covariate else _read_first_states(episodes, state_names)
    covariates = [name for name in names if name in episodes.covariates or name not in states]
    columns = {**states, **episodes.require_covariates(covariates)}
    first_indices = people.first_episodes[people.segment_people]
    is_tied = episodes.first_step[indices] == episodes.first_step[first_indices]
    for name in names:
        is_different = is_tied & (columns[name][indices] != columns[name][first_indices])
        if is_different.any():
            pair = first_indices[is_different][0], indices[is_different][0]
            first, second = (
                f"{to_python_label(columns[name][index])!r} in {episodes.format_episode(index)}"
                for index in pair
            )
            raise InputError(
                f"The shares depend on {name!r}, which is {first} and {second}, of the same "
                "cluster. Use a column with one value for each person."
            )
    return {name: columns[name][people.first_episodes] for name in names}
