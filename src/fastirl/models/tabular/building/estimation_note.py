"""The summary's paragraph on estimated transitions, with the increments' probabilities.

Their standard errors follow by the delta method from the multinomial covariance of the counts.
"""

import numpy as np

from fastirl.models.tabular.building.structure import INCREMENT, STRUCTURE_NAMES
from fastirl.models.tabular.building.transition_counts import TransitionCounter, TransitionTerms
from fastirl.models.tabular.frequencies import TransitionFrequencies
from fastirl.utils.arrays import Floats
from fastirl.utils.formatting import format_count

_MAX_LISTED_INCREMENTS = 24


def format_estimation_note(
    counter: TransitionCounter,
    terms: TransitionTerms,
    frequencies: TransitionFrequencies,
    assumed_count: int,
) -> str:
    """Return how the transitions were estimated. `assumed_count` pairs had no observation."""
    columns, codes = counter.state_columns, counter.structure_codes
    counts = frequencies.count_outcomes(counter.episodes.with_weights(counter.multiplicities))
    text = f"The transitions were estimated from {counts[1:].sum():,.10g} observations"
    text += ", step by step." if counter.is_time_varying else "."
    if codes.any():
        structures = (
            f"{action!r} {STRUCTURE_NAMES[code]}"
            for action, code in zip(columns.space.actions, codes, strict=True)
        )
        text += f" Structure: {', '.join(structures)}"
        text += ", with shared increments" * counter.is_shared
        if (codes == INCREMENT).any():
            if len(values := counter.structured_transitions.observations.values):
                text += f"; increments range from {values.min()} to {values.max()}"
            max_level = counter.increment_index.max_levels.max()
            text += f"; {columns.state_names[0]} stops at {max_level}"
        text += "." + _format_grouping_note(counter)
        if counter.exogenous_index:  # the increments are outcomes of the first factor
            frequencies = terms.select_first_factor().estimate_frequencies(counter.episodes)
        text += _format_increment_note(counter, terms, frequencies)
    if counter.exogenous_index:
        names = ", ".join(counter.exogenous_index.names)
        text += f" Exogenous, each with one Markov matrix for all actions: {names}."
    if assumed_count:
        pairs = format_count(assumed_count, "unseen pair")
        text += f" For {pairs}, the state is assumed to be unchanged."
    return text


def _format_grouping_note(counter: TransitionCounter) -> str:
    """Return a sentence for each increment distribution, on which states share it."""
    actions, other_names = (
        counter.state_columns.space.actions,
        counter.state_columns.state_names[1:],
    )
    text = ""
    if not other_names:
        return text
    for index, names in counter.grouping_columns.items():
        subject = "" if counter.is_shared else f" of action {actions[index]!r}"
        if names:
            text += f" The distribution{subject} is estimated separately by {', '.join(names)}"
        else:
            text += f" The distribution{subject} is pooled over {', '.join(other_names)}"
        text += ", as a homogeneity test selected." if counter.requested_grouping is None else "."
    return text


def _format_increment_note(
    counter: TransitionCounter, terms: TransitionTerms, frequencies: TransitionFrequencies
) -> str:
    """Return the increments' log-likelihood and, unless there are many, their probabilities."""
    outcomes, keys, values = terms.increments
    if not len(outcomes):
        return ""
    counts = frequencies.count_outcomes(counter.episodes)
    probabilities = frequencies.proportions
    if len(intervals := frequencies.censoring_intervals):
        probabilities = frequencies.censored_estimate.probabilities.copy()
        cumulative, ends = np.append(0.0, probabilities.cumsum()), np.sort(intervals[:, 1:])
        probabilities[intervals[:, 0]] = cumulative[ends[:, 1] + 1] - cumulative[ends[:, 0]]
    observed = np.append(outcomes, intervals[:, 0])
    observed = observed[counts[observed] > 0]
    log_likelihood = counts[observed] @ np.log(probabilities[observed])
    text = f" The increments have log-likelihood {log_likelihood:.3f}"
    if len(outcomes) > _MAX_LISTED_INCREMENTS:
        return f"{text}, with {len(outcomes):,} estimated probabilities."
    episodes = counter.episodes
    variances = frequencies.count_outcomes(episodes.with_weights(episodes.variance_weights))
    distributions: dict[int, list[str]] = {}
    for outcome, key, value in zip(outcomes.tolist(), keys.tolist(), values, strict=True):
        error = _compute_standard_error(frequencies, outcome, counts, variances)
        entry = f"P({value})={probabilities[outcome]:.4f} ({error:.4f})"
        distributions.setdefault(key, []).append(entry)
    lists = (
        f"{_format_distribution_label(counter, key)}{', '.join(entries)}"
        for key, entries in distributions.items()
    )
    return f"{text}. Their probabilities (standard errors): {'; '.join(lists)}."


def _compute_standard_error(
    frequencies: TransitionFrequencies, outcome: int, counts: Floats, variances: Floats
) -> float:
    """Return the error of an exact outcome's probability, given the variance of each count."""
    gradient = np.eye(1, len(counts), outcome)[0]
    if len(frequencies.censoring_intervals):
        gradient = frequencies.censored_estimate.compute_vjp(gradient)
    gradient -= frequencies.sum_by_multinomial(frequencies.proportions * gradient)
    return float(np.sqrt(variances @ gradient**2) / frequencies.sum_by_multinomial(counts)[outcome])


def _format_distribution_label(counter: TransitionCounter, key: int) -> str:
    """Return the action, group and step of the distribution with this key, as a prefix."""
    columns = counter.state_columns
    time, group, action = map(int, np.unravel_index(key, columns.space.shape))
    parts = [] if counter.is_shared else [f"action {columns.space.actions[action]!r}"]
    if names := counter.grouping_columns[action]:
        state = int(np.argmax(counter.increment_index.group_states(names) == group))
        parts += [f"{name} {columns.components[name][state]}" for name in names]
    parts += [f"step {time + columns.origin}"] * counter.is_time_varying
    return f"for {', '.join(parts)}, " if parts else ""
