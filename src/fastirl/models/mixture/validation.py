"""Checks of the arguments of `Mixture`, and of the demonstrations that it is fitted to."""

from collections.abc import Iterable, Mapping

from fastirl.base.error_sources import FirstStage, MonteCarlo
from fastirl.base.fitted_basis import FittedBasis
from fastirl.base.latent_types import LatentTypes
from fastirl.base.loss import Method
from fastirl.base.model import Model, ModelPool
from fastirl.data.episodes import Episodes
from fastirl.data.hashing import hash_episodes
from fastirl.data.people import People
from fastirl.data.pooled import PooledEpisodes
from fastirl.utils.arrays import validate_integer
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels

# The search fits every smaller number of types first.
MAX_TYPE_COUNT = 50


def validate_types(model: object, type_count: object) -> tuple[Labels, list[Model]]:
    """Return the label and the model of each type."""
    if isinstance(model, Model):
        if type_count is None:
            raise InputError("Give the number of types, as in Mixture(model, 2).")
        count = validate_integer(type_count, "types", minimum=1)
        members = [model] * min(count, MAX_TYPE_COUNT + 1)
    elif isinstance(model, Mapping | list | tuple) and len(model):
        members = list(model.values() if isinstance(model, Mapping) else model)
        if type_count is not None and type_count != len(members):
            raise InputError(
                f"types is {type_count!r}, but the list has {len(members)} models, one for each "
                "type. Leave `types` out."
            )
    else:
        raise InputError(
            f"model is a {type(model).__name__}. Give a model and the number of types, or a list "
            "with a model for each type."
        )
    if len(members) > MAX_TYPE_COUNT:
        raise InputError(f"A mixture takes up to {MAX_TYPE_COUNT} types. Use fewer.")
    labels = Labels.from_names(model if isinstance(model, Mapping) else None, len(members), "types")
    models = [
        _validate_member(member, label) for label, member in zip(labels, members, strict=True)
    ]
    _check_one_first_stage(models)
    return labels, models


def validate_varying_names(
    vary: object, models: list[Model], is_exchangeable: bool
) -> tuple[str, ...]:
    """Return the features whose coefficients differ between types."""
    features = list(dict.fromkeys(name for model in models for name in model.names))
    if vary is None:
        names = features if is_exchangeable else []
    elif isinstance(vary, str):
        names = [vary]
    elif isinstance(vary, Iterable):
        names = [*map(str, vary)]
    else:
        raise InputError(f"vary is a {type(vary).__name__}. Give a list of feature names.")
    # A term such as "C(mode)" stands for all its levels.
    levels = {name: [x for x in features if x.startswith(f"{name}[")] for name in names}
    names = [x for name in names for x in (name not in features and levels[name]) or [name]]
    for name in names:
        if name not in features:
            hint = Labels(features).format_suggestion(name) or " See the model's `names`."
            raise InputError(f"vary names {name!r}, which is not a feature.{hint}")
    if not names and len({*map(id, models)}) < len(models):
        raise InputError(
            "Two types have the same model and the same coefficients, so they cannot differ. Name "
            "the coefficients that differ in `vary`."
        )
    return tuple(name for name in features if name in names)


def check_demonstrations(models: list[Model], episodes: Episodes, method: Method) -> None:
    """Raise `InputError` unless a mixture of `models` can be fitted to `episodes` by `method`."""
    if method != "mle":
        raise InputError("Types are inferred from a likelihood, so a Mixture needs method='mle'.")
    if episodes.is_population:
        raise InputError(
            "Population data list single decisions, and a Mixture needs each person's episodes. "
            "Simulate episodes instead."
        )
    if episodes.is_out_of_core:
        raise InputError(
            "A Mixture reads every person at each step, so it needs the demonstrations in memory. "
            "Read them, or a sample of the people, with `Demonstrations.from_table`."
        )
    if isinstance(episodes, PooledEpisodes) and not isinstance(models[0], ModelPool):
        raise InputError(
            f"demonstrations holds {len(episodes.sets):,} sets, but every type of a Mixture sees "
            "all the people. Put the episodes in one set, or mix a Pooled model."
        )


def check_person_weights(episodes: Episodes) -> None:
    """Reject frequencies that are constant in each cluster: they are surely people's weights."""
    if episodes.clusters is None or episodes.weight_type != "frequency":
        return
    people = People.from_episodes(episodes)
    repeats, offsets = people.groups.segment_weights, people.groups.offsets
    if repeats.max() > 1 and (repeats == repeats[offsets[people.segment_people]]).all():
        name = episodes.format_episode(people.groups.segment_episodes[repeats.argmax()])
        raise InputError(
            f"The weight of {name} is {repeats.max():,.0f}. Whole numbers are frequencies, so one "
            "person would have repeated each decision that many times. To weight people, read "
            "the data with weight_type='sampling'. To repeat decisions, list each one."
        )


def _validate_member(model: object, label: object) -> Model:
    if not isinstance(model, Model) or model.get_capability(LatentTypes):
        raise InputError(
            f"Type {label!r} is a {type(model).__name__}. Give a model such as a Tabular or a "
            "Pooled."
        )
    if model.get_capability(MonteCarlo):
        raise InputError(
            f"A {type(model).__name__} model's likelihood is an average over draws, whose error "
            "would resemble a difference between types. Mix a model with an exact likelihood."
        )
    if model.get_capability(FittedBasis):
        raise InputError(
            f"A {type(model).__name__} model estimates its values from the behavior of everyone, "
            "so it cannot tell types apart. Mix a model with known or estimated transitions."
        )
    return model


def _check_one_first_stage(models: list[Model]) -> None:
    """Reject types whose dynamics come from different samples: their errors are added as one."""
    stages = [model.get_capability(FirstStage) for model in {id(m): m for m in models}.values()]
    if len(stages := [*filter(None, stages)]) < 2:
        return
    samples = {
        tuple(int(hash_episodes(sample).sum()) for sample in stage.first_stage_episodes)
        for stage in stages
    }
    if len(samples) > 1:
        raise InputError(
            "The types' transitions were estimated from different episodes, and the errors cannot "
            "allow for that. Estimate them from the same episodes, or give them as known."
        )
