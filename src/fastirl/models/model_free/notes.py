"""The paragraphs that a `ModelFree` model adds to the summary."""

import numpy as np

from fastirl.data.episodes import Episodes
from fastirl.models.model_free.sample import classify_last_transitions
from fastirl.models.model_free.spec import ModelFreeSpec
from fastirl.models.model_free.values import ContinuationValues
from fastirl.utils.formatting import format_count, truncate_list

_MAX_LISTED_COLUMNS = 8


def format_notes(spec: ModelFreeSpec, values: ContinuationValues, episodes: Episodes) -> list[str]:
    """Return notes on the basis, and on how the ends of the episodes were read."""
    notes = [f"{_format_basis_note(spec, values)} {_format_ending_note(spec, episodes)}".strip()]
    if adjustment := values.adjustment:
        notes.append(
            f"This reward and its values miss a pattern in the choices: fitting "
            f"{format_count(len(adjustment.terms), 'term')} directly to them gains "
            f"{adjustment.log_likelihood_gain:,.1f} nats. `Policy` uses that fit, so it is "
            f"{'partly ' if adjustment.scale else ''}a clone, and its performance is no evidence "
            "for the reward. The coefficients, the log-likelihood and `predict` do not use it."
        )
    return notes


def _format_basis_note(spec: ModelFreeSpec, values: ContinuationValues) -> str:
    note = f"Continuation values use {format_count(len(values.terms), 'basis function')} per action"
    if spec.basis is not None:
        return f"{note}, from `basis`. Their error is the change that further terms make."
    projection, dimension = values.coordinates.projection, spec.state_dimension or 0
    indices = {index for term in values.terms for index, _ in term}
    is_used = projection[[index for index in indices if index < len(projection)]] != 0
    names = spec.state_names or [f"column {index}" for index in range(dimension)]
    columns = [names[index] for index in np.flatnonzero(is_used[:, :dimension].any(axis=0))]
    inputs = truncate_list(columns, _MAX_LISTED_COLUMNS)
    if (is_used.sum(axis=1) > 1).any():
        inputs = [format_count(len(is_used), "linear combination") + " of the state's columns"]
    inputs += ["the time"] * int(is_used[:, dimension:].any())
    inputs += ["the features"] * (len(indices) > len(is_used))
    return f"{note}, selected from the data" + (
        f": they depend on {', '.join(inputs)}." if inputs else "."
    )


def _format_ending_note(spec: ModelFreeSpec, episodes: Episodes) -> str:
    is_early = (episodes.weights > 0) & (episodes.first_step + episodes.lengths != spec.horizon)
    if not is_early.any():
        return ""
    if episodes.recorded_terminated is None and episodes.done is None:
        return (
            "No terminations are recorded, so each episode is taken to continue after its record "
            "ends. If some terminate, pass `terminated`."
        )
    is_terminated = classify_last_transitions(spec, episodes)[0] & is_early
    note = (
        f"Episodes that terminate: {is_terminated.sum():,}; that are censored: "
        f"{(is_early & ~is_terminated).sum():,}."
    )
    if episodes.recorded_terminated is None:
        note += (
            " The longest may have terminated or reached a time limit, so their last transitions "
            "are not used; `terminated` decides that."
        )
    return note
