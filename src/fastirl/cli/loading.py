"""Construction of a model and its demonstrations from command-line options.

Each kind of model lists the options that it reads, as space-separated parameter names, and rejects
the others before any file is read.
"""

import copy
import sys
from pathlib import Path
from typing import Any, TypeIs

import click

from fastirl.cli import parsing
from fastirl.cli.choices import LONG_TABLE_OPTIONS, WIDE_TABLE_OPTIONS, build_logit
from fastirl.cli.output import show_elapsed_time
from fastirl.utils.exceptions import InputError
lazy from fastirl.api.result import Fit
lazy from fastirl.api.saving import load
lazy from fastirl.base.model import Model, ModelPool
lazy from fastirl.demonstrations import Demonstrations
lazy from fastirl.models.logit.model import Logit
lazy from fastirl.models.model_free.model import ModelFree
lazy from fastirl.models.network.model import RoadNetwork
lazy from fastirl.models.tabular.model import Tabular
lazy from fastirl.models.tabular.traits.model import TraitTabular
lazy from fastirl.utils.typing import TableLike

TEXT_FILE_OPTIONS = "encoding decimal"
_COLUMN_OPTIONS = f"state action step origin {TEXT_FILE_OPTIONS}"
_MDP_OPTIONS = "horizon discount temperature use on_arrival reference"
_TABULAR_OPTIONS = (
    f"features feature formula terminal start offset {_MDP_OPTIONS} {_COLUMN_OPTIONS}"
)
_TRANSITION_TABLE_OPTIONS = f"transitions probability to_state allowed {_TABULAR_OPTIONS}"
_TRANSITION_ESTIMATION_OPTIONS = (
    "structure shared by increment by_step unseen allowed states actions"
)
_EPISODE_OPTIONS = (
    "episode weight weight_type cluster next_state terminated covariates wide where bins gaps "
    + _COLUMN_OPTIONS
)
_NETWORK_CONSTRUCTOR_OPTIONS = (
    "turns destinations bends crs degrees turn_thresholds columns banned zones closed drive_on "
    f"formula link_size scale discount temperature {TEXT_FILE_OPTIONS}"
)
_NETWORK_OPTIONS = f"links nodes two_way use offset {_NETWORK_CONSTRUCTOR_OPTIONS}"
_TRIP_OPTIONS = (
    "trip step link node destination weight weight_type cluster covariates first_link_given "
    + TEXT_FILE_OPTIONS
)


class ProvidedOptions(dict[str, Any]):
    """The options present on the command line, by parameter name.

    Methods take `names` as one space-separated string.
    """

    def __init__(self, **options: object) -> None:
        super().__init__({name: value for name, value in options.items() if value is not None})

    @property
    def has_network(self) -> bool:
        """Whether the options define a road network."""
        return "links" in self or "turns" in self

    def select_options(self, names: str) -> dict[str, Any]:
        """Return the provided options among `names`, as keyword arguments."""
        return {name: self[name] for name in names.split() if name in self}

    def pop_table_options(self) -> dict[str, Any]:
        """Remove the options of a network's table, and return them under their Python names."""
        names = {"select": "links", "attribute": "attribute", "by": "by"}
        return {names[name]: self.pop(name) for name in names if name in self}

    def check_absent(self, names: str, circumstance: str) -> None:
        """Raise `InputError` if any of `names` was provided, as it would have no effect."""
        parameters = click.get_current_context().command.params
        selected = self.select_options(names)
        if flags := [parameter.opts[0] for parameter in parameters if parameter.name in selected]:
            verb, pronoun = ("does", "it") if len(flags) == 1 else ("do", "them")
            raise InputError(
                f"{', '.join(flags)} {verb} not apply {circumstance}. Leave {pronoun} out."
            )

    def check_only(self, names: str, circumstance: str) -> None:
        """Raise `InputError` if any option other than `names` was provided."""
        self.check_absent(" ".join(self.keys() - set(names.split())), circumstance)


def load_model_and_demonstrations(
    path: str, provided: ProvidedOptions
) -> tuple[Model, Demonstrations]:
    """Return a road network and trips, or another model and episodes."""
    if "model_free" in provided:
        return _load_model_free(path, provided)
    if provided.select_options("case chosen available wide_column"):
        model = load_logit(path, provided)
        return model, model.demonstrations
    if "traits" in provided and "transitions" in provided and not provided.has_network:
        return _load_model_with_traits(path, provided)
    if Path(path).is_dir() and "transitions" in provided and not provided.has_network:
        provided.check_absent("wide", "to a directory of parts")
        model = build_model(provided, extra_tabular_options=_EPISODE_OPTIONS)
        options = provided.select_options(_EPISODE_OPTIONS)
        options.pop("encoding", None)
        return model, Demonstrations.from_parts(path, **options)
    if provided.has_network or "transitions" in provided:
        model = build_model(
            provided,
            extra_tabular_options=_EPISODE_OPTIONS,
            extra_network_options=f"gaps {_TRIP_OPTIONS}",
        )
        return model, _read_demonstrations(path, provided, as_trips=provided.has_network)
    accepted = f"traits {_TRANSITION_ESTIMATION_OPTIONS} {_EPISODE_OPTIONS} {_MDP_OPTIONS}"
    provided.check_only(f"{accepted} {_TABULAR_OPTIONS}", "without --transitions or --links")
    features = _resolve_features(provided)
    options = provided.select_options(accepted) | _resolve_label_options(provided)
    with show_elapsed_time(f"Reading {path}"):
        model = Tabular.from_demonstrations(path, features, **options)
    return model, model.demonstrations


def load_logit(path: str, provided: ProvidedOptions) -> Logit:
    """Return the model of a long choice table or, with `--wide`, of a wide one."""
    layout = "wide" if "wide" in provided else "long"
    accepted = WIDE_TABLE_OPTIONS if "wide" in provided else LONG_TABLE_OPTIONS
    provided.check_only(accepted, f"to a {layout} choice table")
    with show_elapsed_time(f"Reading {path}"):
        return build_logit(path, provided)


def _load_model_with_traits(path: str, provided: ProvidedOptions) -> tuple[Model, Demonstrations]:
    """Read the episodes first, since a formula derives its basis from their traits."""
    traits = provided["traits"]
    provided["covariates"] = [*provided.get("covariates", ()), *traits]
    data = _read_demonstrations(path, provided, as_trips=False)
    provided["traits"] = copy.replace(data, covariates=data.require_covariates(traits))
    return build_model(provided, extra_tabular_options=f"traits {_EPISODE_OPTIONS}"), data


def build_model(
    provided: ProvidedOptions, *, extra_tabular_options: str = "", extra_network_options: str = ""
) -> Tabular | TraitTabular | RoadNetwork:
    """Return the model of `--transitions` or `--links`; also accept the `extra_*` options."""
    if provided.has_network:
        provided.check_only(f"{_NETWORK_OPTIONS} {extra_network_options}", "to a road network")
        with show_elapsed_time("Reading the network"):
            return _build_network(provided)
    if "transitions" not in provided:
        raise InputError(
            "Give a fit that `fastirl fit --save FILE` wrote, or a model: --transitions with its "
            "features, or --links."
        )
    provided.check_only(
        f"{_TRANSITION_TABLE_OPTIONS} {extra_tabular_options}", "with --transitions"
    )
    features = _resolve_features(provided)
    options = provided.select_options(
        f"traits probability allowed {_MDP_OPTIONS} {_COLUMN_OPTIONS}"
    )
    options |= _resolve_label_options(provided)
    with show_elapsed_time("Reading the model"):
        return Tabular.from_tables(
            provided["transitions"],
            features,
            next_state=provided.get("to_state") or provided.get("next_state") or None,
            **options,
        )


def load_fit(path: str) -> Fit:
    """Read a saved fit."""
    with show_elapsed_time(f"Reading {path}"):
        return load(path)


def load_demonstrations(model: Model, path: str, provided: ProvidedOptions) -> Demonstrations:
    """Read further episodes or trips for a saved fit's model."""
    if is_logit(member := get_first_member(model)):
        return load_logit(path, provided).demonstrations
    if traits := getattr(member, "traits", ()):
        provided["covariates"] = [*provided.get("covariates", ()), *traits]
    if as_trips := find_network(model) is not None:
        provided.check_only(_TRIP_OPTIONS, "to trips")
    else:
        provided.check_only(_EPISODE_OPTIONS, "to episodes")
    return _read_demonstrations(path, provided, as_trips=as_trips)


def load_demand(model: RoadNetwork, provided: ProvidedOptions) -> tuple[TableLike, dict[str, Any]]:
    """Return `--demand`, a table or a TNTP file, and the options with which to read it."""
    if _is_tntp(path := provided["demand"]):
        return model.tntp_demand(path, **provided.select_options("encoding")), {}
    return path, provided.select_options(TEXT_FILE_OPTIONS)


def apply_demand(model: RoadNetwork, provided: ProvidedOptions) -> RoadNetwork:
    """Return `model` with `--demand` as its default demand."""
    demand, options = load_demand(model, provided)
    return model.changed(start=demand, **options)


def get_first_member(model: Model) -> Model:
    """Return the first model of a pool or a mixture, or else `model` itself."""
    return model.models[0] if isinstance(model, ModelPool) else model


def find_network(model: Model) -> RoadNetwork | None:
    """Return `model`, or the first member of a pool or a mixture, if that is a road network."""
    first = get_first_member(model)
    return first if is_network(first) else None


def is_network(model: Model) -> TypeIs[RoadNetwork]:
    """Return whether `model` is a `RoadNetwork`, without importing that family if it is unused."""
    return "fastirl.models.network.model" in sys.modules and isinstance(model, RoadNetwork)


def is_logit(model: Model) -> TypeIs[Logit]:
    """Return whether `model` is a `Logit`, without importing that family if it is unused."""
    return "fastirl.models.logit.model" in sys.modules and isinstance(model, Logit)


def _load_model_free(path: str, provided: ProvidedOptions) -> tuple[Model, Demonstrations]:
    accepted = f"actions horizon discount temperature {_EPISODE_OPTIONS}"
    provided.check_only(f"model_free feature formula {accepted}", "with --model-free")
    if len(sources := provided.select_options("feature formula")) != 1:
        raise InputError(
            "With --model-free, give --feature NAME=EXPRESSION for each, or --formula."
        )
    with show_elapsed_time(f"Reading {path}"):
        model = ModelFree.from_demonstrations(
            path, sources.popitem()[1], **provided.select_options(accepted)
        )
    return model, model.demonstrations


def _read_demonstrations(path: str, provided: ProvidedOptions, *, as_trips: bool) -> Demonstrations:
    with show_elapsed_time(f"Reading {path}"):
        if as_trips:
            options = provided.select_options(_TRIP_OPTIONS)
            if "step" in options:
                options["step"] = parsing.parse_optional_column(options["step"])
            return Demonstrations.from_trips(path, **options)
        return Demonstrations.from_table(path, **provided.select_options(_EPISODE_OPTIONS))


def _resolve_features(provided: ProvidedOptions) -> Path | str | dict[str, str]:
    """Return the value of whichever of `--features`, `--feature` and `--formula` was provided."""
    if isinstance(provided.get("action"), list):
        raise InputError("A model built from tables has one action column. Give --action once.")
    sources = provided.select_options("features feature formula")
    if len(sources) != 1:
        raise InputError(
            "Give the features in one way: --features FILE, --feature NAME=EXPRESSION for each, or "
            "--formula TEXT. For route choice, give --links FILE and --use COLUMN."
        )
    if "features" in sources:
        return Path(sources["features"])
    provided.check_absent("use on_arrival", "without a table of --features")
    if isinstance(provided.get("reference"), str):
        raise InputError("Without a table of --features, give --reference ACTION=WEIGHT for each.")
    return sources.popitem()[1]


def _resolve_label_options(provided: ProvidedOptions) -> dict[str, Any]:
    """Return the options whose meaning depends on the state's columns, or on the kind of model."""
    options = provided.select_options("terminal start offset")
    parse_state = parsing.parse_tuple_label if isinstance(provided.get("state"), list) else str
    if "offset" in options:
        options["offset"], *extra_offsets = options["offset"]
        if extra_offsets:
            raise InputError("A model of states and actions takes one --offset. Give their sum.")
    if start := options.get("start"):
        probabilities = {start: 1.0} if isinstance(start, str) else start
        options["start"] = {
            parse_state(state): probability for state, probability in probabilities.items()
        }
    if terminals := options.get("terminal"):
        # The library distinguishes a condition from a label only if it gets a single string.
        first = terminals[0]
        is_single = len(terminals) == 1 and (
            parse_state is str or "," not in first or " in " in first
        )
        options["terminal"] = first if is_single else [*map(parse_state, terminals)]
    return options


def _build_network(provided: ProvidedOptions) -> RoadNetwork:
    if ("use" in provided) == ("formula" in provided):
        raise InputError(
            "Name each feature of the network with --use, as in --use length --use link_constant, "
            "or else give --formula."
        )
    options = provided.select_options(_NETWORK_CONSTRUCTOR_OPTIONS)
    options["features"] = provided.get("use")
    if provided.get("gaps", "refuse") != "refuse":
        options["gaps"] = provided["gaps"]
    if "offset" in provided:
        assignments = [text if "=" in text else f"{text}=1" for text in provided["offset"]]
        options["offset"] = parsing.parse_named_numbers(assignments)
    links, nodes = provided.get("links", ""), provided.get("nodes")
    if nodes is not None and _is_tntp(nodes) != _is_tntp(links):
        raise InputError("Give --links and --nodes both as TNTP files, or both as tables.")
    if not _is_tntp(links):
        return RoadNetwork(links or None, nodes=nodes, two_way=provided.get("two_way"), **options)
    provided.check_absent("two_way", "to a TNTP network, which has a row for each direction")
    provided.check_absent("zones", "to a TNTP network, which lists its own")
    return RoadNetwork.from_tntp(links, nodes, **options)


def _is_tntp(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(".tntp")
