"""Episodes as plain data for saved files. The keys are part of the file format."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
lazy import pandas as pd

from fastirl.data.episodes import Episodes
from fastirl.data.population import PopulationEpisodes
from fastirl.data.ragged import RaggedArray
from fastirl.data.weights import validate_weight_type
from fastirl.utils.arrays import (
    Array,
    Bools,
    Ints,
    compute_offsets,
    validate_number,
    validate_numeric,
)
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

_TIMING_KEYS = ("origin", "origin_known", "resumed")
_POPULATION_KEY = "endless"
_FLAG_KEYS = ("terminated", "default_terminated", "done")


def get_episodes_definition(episodes: Episodes) -> dict[str, object]:
    """Return the constructor's arguments, the time origin, and any flags and known expert."""
    definition: dict[str, object] = {
        "states": episodes.state_sequences,
        "actions": episodes.action_sequences,
        **get_weight_definition(episodes),
        "first_step": episodes.first_step,
        "names": episodes.names,
        "origin": episodes.origin,
        "origin_known": episodes.is_origin_known,
        "resumed": episodes.is_resumed,
        "clusters": episodes.labeled_clusters,
        **get_covariate_definition(episodes),
    }
    for name in _FLAG_KEYS:
        if (flags := getattr(episodes, name)) is not None:
            definition[name] = flags
    if episodes.default_terminated_error:
        definition["default_terminated_error"] = episodes.default_terminated_error
    if episodes.state_names is not None:
        definition["state_names"] = list(episodes.state_names)
    if isinstance(episodes, PopulationEpisodes):
        population = {"expert": episodes.expert, "discounts": episodes.discount_factors}
        definition[_POPULATION_KEY] = population
    return definition


def get_weight_definition(episodes: Episodes) -> dict[str, object]:
    """Return the entries from which `restore_episodes` restores the weights exactly."""
    return {
        "weights": episodes.weights,
        "weight_type": episodes.weight_type,
        "weight_scale": episodes.weight_scale,
    }


def get_covariate_definition(episodes: Episodes) -> dict[str, object]:
    """Return the entry for the covariates, if there are any."""
    return {"covariates": dict(episodes.covariates)} if episodes.covariates else {}


def is_population_definition(definition: Mapping[str, object]) -> bool:
    """Return whether `restore_episodes` needs a subclass of `PopulationEpisodes`."""
    return definition.get(_POPULATION_KEY) is not None


def restore_episodes[E: Episodes](cls: Callable[..., E], definition: Mapping[str, Any]) -> E:
    """Return episodes from `get_episodes_definition`, or from the arguments of a subclass."""
    arguments = dict(definition)
    timing = {key: arguments.pop(key) for key in _TIMING_KEYS if key in arguments}
    flags_by_name = {name: arguments.pop(name, None) for name in _FLAG_KEYS}
    flag_error = str(arguments.pop("default_terminated_error", ""))
    state_names = arguments.pop("state_names", None)
    weight_type = validate_weight_type(arguments["weight_type"])
    weight_scale = validate_number(
        arguments.pop("weight_scale"), "weight_scale", minimum=0, exclusive=True
    )
    arguments["weight_type"] = "frequency"  # saved weights must not be normalized again
    if (clusters := arguments.get("clusters")) is not None and clusters.dtype == object:
        arguments["clusters"] = pd.Categorical(clusters)  # saved labels are already distinct
    if (covariates := arguments.get("covariates")) is not None:
        arguments["covariates"] = {
            name: pd.Categorical(values) if values.dtype == object else values
            for name, values in covariates.items()
        }
    if (population := arguments.pop(_POPULATION_KEY, None)) is not None:
        arguments["expert"] = validate_numeric(population["expert"], "expert")
        arguments["discount_factors"] = validate_numeric(population["discounts"], "discounts")
    episodes = cls(**arguments)
    if population is not None:
        episodes.discount_factors = np.broadcast_to(episodes.discount_factors, len(episodes))
    episodes.weight_type, episodes.weight_scale = weight_type, weight_scale
    episodes.has_declared_clusters = True
    for name, flags in flags_by_name.items():
        if flags is not None:
            setattr(episodes, name, _validate_flags(flags, name, len(episodes)))
    if flag_error:
        episodes.default_terminated_error = flag_error
    if state_names is not None:
        episodes.state_names = tuple(map(str, state_names))
    if timing:
        episodes.origin = int(timing["origin"])
        episodes.is_origin_known = bool(timing["origin_known"])
        episodes.is_resumed = _validate_flags(timing["resumed"], "resumed", len(episodes))
    return episodes


def restore_ragged_array(entries: object, lengths: object, labels: object) -> RaggedArray:
    """Validate sequences from a file, since kernels do not check their offsets and indices."""
    values = validate_numeric(entries, "entries")
    counts = _validate_indices(validate_numeric(lengths, "lengths"), len(values) + 1, "lengths")
    if counts.sum(dtype=float) != len(values):
        raise InputError(f"The episodes' lengths do not add up to their {len(values):,} entries.")
    if labels is not None:
        if not isinstance(labels, Labels):
            raise InputError("The episodes' labels are not a list of labels.")
        values = _validate_indices(values, len(labels), "entries")
    return RaggedArray(values, compute_offsets(counts), labels)


def _validate_flags(values: object, name: str, episode_count: int) -> Bools:
    return validate_numeric(values, name).astype(bool).reshape(episode_count)


def _validate_indices(values: Array, count: int, name: str) -> Ints:
    is_integer = values.ndim == 1 and values.dtype.kind in "iu"
    if not is_integer or values.min(initial=0) < 0 or (values.size and values.max() >= count):
        raise InputError(f"The episodes' {name} must be whole numbers from 0 to {count - 1:,}.")
    return values.astype(np.int64, copy=False)
