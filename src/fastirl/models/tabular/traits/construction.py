"""A `TraitSpec` from the constructors' options, from changes to another, or from a saved file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import sparse

from fastirl.base.feature_basis import attach_basis, find_basis_conflict, list_bases, merge_bases
from fastirl.data.covariates import Covariates, validate_covariates
from fastirl.data.tables import validate_covariate_names
from fastirl.demonstrations import Demonstrations
from fastirl.formulas.label_checks import check_compared_labels
from fastirl.models.tabular.building.assembly import is_file_name, name_expressions
from fastirl.models.tabular.building.feature_input import FeatureInput
from fastirl.models.tabular.definition import export_definition, restore_spec
from fastirl.models.tabular.options import TraitsLike, is_data_frame
from fastirl.models.tabular.results.modification import apply_changes
from fastirl.models.tabular.spec import TabularSpec
from fastirl.models.tabular.state_columns import make_column_lookup
from fastirl.models.tabular.traits.features import TraitFeatures
from fastirl.models.tabular.traits.source import FeatureBlock, TraitSource
from fastirl.models.tabular.traits.spec import Population, TraitSpec, make_no_population_error
from fastirl.utils.arrays import compute_offsets, validate_numeric
from fastirl.utils.compound_labels import validate_column_names
from fastirl.utils.exceptions import InputError
from fastirl.utils.expressions import Expression
from fastirl.utils.labels import Labels

_OTHER_MODEL_REMEDY = "build the other model with its constructor, and pass it as `model`"


def list_trait_names(traits: TraitsLike) -> tuple[str, ...]:
    """Return the names in the option `traits`."""
    if isinstance(traits, Demonstrations):
        return tuple(traits.covariates)
    if isinstance(traits, Mapping) or is_data_frame(traits):
        return tuple(map(str, traits.columns if is_data_frame(traits) else traits))
    return validate_covariate_names(traits)


def build_trait_spec(
    build_template: Callable[[TraitSource], TabularSpec],
    features: object,
    traits: TraitsLike,
    episodes: object,
    options: Mapping[str, object],
) -> TraitSpec:
    """Return the spec of a constructor, given any demonstrations among its arguments."""
    names, features = list_trait_names(traits), name_expressions(features)
    if not names:
        raise InputError("traits names no column. Read the demonstrations with `covariates`.")
    reserved = {*validate_column_names(options.get("state", "state")), "state", "action", "step"}
    for name in reserved.union(map(options.get, ("action", "step"))).intersection(names):
        raise InputError(
            f"{name!r} is both a trait and the state, the action or the step. Remove a trait from "
            "`state`, and read it with `covariates`."
        )
    if not isinstance(features, str | Mapping) or (
        isinstance(features, str) and is_file_name(features)
    ):
        raise InputError("With traits, give the features as a formula or as expressions.")
    episodes, sample, weights = (
        traits if isinstance(traits, Demonstrations) else episodes,
        None,
        None,
    )
    if isinstance(traits, Mapping) or is_data_frame(traits):
        count = np.size(traits[names[0]])
        sample, weights = validate_covariates(traits, count, "row {}".format), np.ones(count)
    elif isinstance(episodes, Demonstrations):
        sample = episodes.require_covariates(names)
    source = TraitSource(features, names, sample)
    try:
        template = build_template(source)
    except InputError as error:
        if name := next((name for name in names if f"uses {name!r}, but" in str(error)), None):
            raise InputError(
                f"Only features may use the trait {name!r}, since all people share the dynamics. "
                "For one that affects them, list it in `state` instead; it then stays constant."
            ) from None
        raise
    if source.rows.uses_next_state and template.first_stage is not None:
        raise InputError(
            "With estimated transitions, a feature cannot depend on both a trait and the next "
            "state. Write it in terms of the current state and the action."
        )
    template = replace(template, names=attach_basis(template.names, source.basis))
    spec = TraitSpec(template, TraitFeatures.from_source(source, template.names))
    if sample is not None and weights is not None:
        return replace(spec, population=Population.from_traits(sample, weights))
    return replace(spec, sample=episodes) if isinstance(episodes, Demonstrations) else spec


def rebase_trait_spec(spec: TraitSpec, names: Iterable[object]) -> TraitSpec:
    """Return the spec with its formula on the basis that the fitted `names` carry."""
    names, template, source = list(names), spec.template, spec.features.source
    basis, current = merge_bases(list_bases(names)), merge_bases(list_bases(template.names))
    conflict = find_basis_conflict(current, basis)
    if conflict is None and (not current or {*map(str, names)} <= {*template.names}):
        return spec
    if source is None or spec.has_edited_features or template.arrival_features:
        if conflict is None:
            return spec
        raise InputError(
            f"This model's {conflict} is not on the fitted basis, and cannot be evaluated again. "
            "Use `model.changed(start=demonstrations)` of the fitted model for other people."
        )
    rows, is_used = source.rows, source.is_used
    source = TraitSource(source.features, source.trait_names, source.sample, basis)
    evaluated = source.evaluate(rows.state_columns, rows.transitions, is_used)
    feature_input = FeatureInput(evaluated.features, evaluated.names, template.space)
    values, offsets = feature_input.build_features(template.dynamics)
    new_names = attach_basis(feature_input.names, source.basis)
    template = replace(template, features=values, feature_offsets=offsets, names=new_names)
    return replace(spec, template=template, features=TraitFeatures.from_source(source, new_names))


def apply_trait_changes(spec: TraitSpec, changes: Mapping[str, object]) -> TraitSpec:
    """Return the spec after the changes that `TraitTabular.changed` documents."""
    changes, template = dict(changes), spec.template
    edits, people = changes.pop("traits", None), changes.get("start")
    if isinstance(people, Demonstrations):
        del changes["start"]
        spec = replace(spec, template=(template := replace(template, start=None)))
        spec = replace(spec, population=Population.from_episodes(spec, people), sample=None)
        spec = reduce(_edit_traits, spec.trait_edits, replace(spec, trait_edits=()))
    if changes:
        if (features := changes.get("features")) is not None:
            _check_feature_changes(spec, features)
            spec = replace(spec, has_edited_features=True)
        template = apply_changes(template, changes)
        is_extended = (template.dynamics.is_allowed & ~spec.template.dynamics.is_allowed).any()
        if is_extended or (spec.features.uses_next_state and "transitions" in changes):
            raise InputError(
                "These changes need new values of the features that depend on traits: "
                f"{_OTHER_MODEL_REMEDY}."
            )
        spec = replace(spec, template=template)
    return spec if edits is None else _edit_traits(spec, edits)


def _check_feature_changes(spec: TraitSpec, change: object) -> None:
    names, indices = Labels(spec.template.names), spec.features.indices
    if not isinstance(change, Mapping) or np.isin(names.find_indices(change), indices).any():
        raise InputError(
            "features must be a dict of features that do not depend on traits. For the others, "
            f"change `traits` or `theta`, or {_OTHER_MODEL_REMEDY}."
        )


def _edit_traits(spec: TraitSpec, edits: object) -> TraitSpec:
    names, population = spec.features.trait_names, spec.with_people_of(spec.sample).population
    if not isinstance(edits, Mapping) or not {*edits} <= {*names}:
        raise InputError(
            f"traits must be a dict from some of {', '.join(names)} to a number or an expression."
        )
    if population is None:
        raise make_no_population_error()
    current = {**population.traits, **population.edited_traits}
    labels = {name: values for name, values in current.items() if values.dtype == object}
    columns = {}
    for name, edit in edits.items():
        is_label = name in labels and isinstance(edit, str) and edit in labels[name]
        if callable(edit) or (isinstance(edit, str) and not is_label):
            check_compared_labels(edit, f"The new {name}", labels)
            edit = Expression(edit, f"The new {name}")(make_column_lookup(current, "traits"))
        elif np.ndim(np.asarray(edit)):
            raise InputError(f"The new {name} is an array. Give a number or an expression.")
        columns[name] = edit
    edited = validate_covariates(columns, len(population.shares), lambda _: "the changed traits")
    edited = frozendict({**population.edited_traits, **edited})
    population = replace(population, edited_traits=edited)
    return replace(spec, population=population, trait_edits=(*spec.trait_edits, edits))


def export_trait_definition(spec: TraitSpec) -> dict[str, object]:
    """Return the template, the population, and the features that have been evaluated."""
    features, population, blocks = spec.features, spec.population, dict(spec.features.blocks)
    return {
        "template": export_definition(spec.template),
        "traits": list(features.trait_names),
        "indices": features.indices,
        "powers": features.powers,
        "uses_next_state": features.uses_next_state,
        "keys": [list(key) for key in blocks],
        "sizes": np.array([len(block.states) for block in blocks.values()]),
        "states": np.concatenate([block.states for block in blocks.values()]),
        "values": np.concatenate([block.values for block in blocks.values()]),
        "population": population
        and {
            "traits": dict(population.traits),
            "shares": population.shares,
            "first_states": population.first_states,
            "edited": dict(population.edited_traits),
        },
    }


def restore_trait_spec(definition: Mapping[str, object]) -> TraitSpec:
    """Validate a saved definition, and return its spec."""
    template, keys, record = definition["template"], definition["keys"], definition["population"]
    powers = definition["powers"]
    if not (isinstance(template, dict) and isinstance(keys, list) and isinstance(powers, dict)):
        raise InputError("The saved model with traits has no template.")
    template = restore_spec(template)
    step_count, state_count, action_count = template.space.shape
    indices, sizes, states, values = (
        validate_numeric(definition[key], key) for key in ("indices", "sizes", "states", "values")
    )
    shapes = [(len(states), count, action_count, len(indices)) for count in (1, step_count)]
    if (
        values.shape not in shapes
        or not np.isfinite(values).all()
        or not np.isin(indices, range(len(template.names))).all()
        or not np.isin(states, range(state_count)).all()
        or sizes.min() < 1
    ):
        raise InputError("The saved features of the traits do not fit the model.")
    boundaries = compute_offsets(sizes)[1:-1]
    parts = (np.split(array, boundaries) for array in (states.astype(np.int64), values))
    features = TraitFeatures(
        tuple(map(str, np.ravel(np.array(definition["traits"], object)))),
        indices.astype(np.int64),
        {name: validate_numeric(x, "powers").reshape(len(indices)) for name, x in powers.items()},
        None,
        bool(definition["uses_next_state"]),
        dict(zip(map(tuple, keys), map(FeatureBlock, *parts, strict=True), strict=True)),
    )
    if not isinstance(record, dict):
        return TraitSpec(template, features)
    shares, first_states = validate_numeric(record["shares"], "shares"), record["first_states"]
    if first_states is not None and first_states.shape != (len(shares), state_count):
        raise InputError("The saved first states do not fit the model.")

    def read_traits(key: str) -> Covariates:
        return validate_covariates(record[key], len(shares), "group {}".format)

    first_states = None if first_states is None else sparse.csr_array(first_states)
    population = Population(read_traits("traits"), shares, first_states, read_traits("edited"))
    return TraitSpec(template, features, population)
