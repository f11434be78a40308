"""The `fastirl predict` command."""

from typing import Any

import click
lazy import numpy as np
lazy import pandas as pd

from fastirl.cli import options, parsing
from fastirl.cli.choices import choice_options
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import (
    TEXT_FILE_OPTIONS,
    ProvidedOptions,
    find_network,
    is_logit,
    is_network,
    load_demand,
    load_demonstrations,
    load_fit,
    load_logit,
)
from fastirl.cli.options import declare_choice, declare_option
from fastirl.cli.output import rename_columns, show_elapsed_time, write_table
from fastirl.cli.paths import INPUT_FILE, INPUT_FILE_OR_DIRECTORY
from fastirl.utils.exceptions import InputError
lazy from fastirl.api.result import Fit
lazy from fastirl.demonstrations import Demonstrations, validate_demonstrations

_TABULAR_TABLES, _NETWORK_TABLES = (
    ("policy", "rewards", "choices"),
    (*options.NETWORK_TABLES, "routes"),
)
_COMMON_TABLES = "elasticities", "episodes", "types", "optima"


@click.command("predict", cls=FastirlCommand)
@click.argument("fit_path", metavar="FIT", type=INPUT_FILE)
@declare_choice(
    "--table",
    "|".join(_TABULAR_TABLES + _NETWORK_TABLES + _COMMON_TABLES),
    "Default: policy, or flows for roads.",
)
@declare_option("--level NUMBER", "Confidence level; 0.95 by default.", float)
@declare_option("--intervals/--no-intervals", "Whether to add se, lower and upper; yes by default.")
@declare_option("--by COLUMN ...", "Grouping: state or step for choices; for roads, a covariate.")
@declare_option(
    "--demonstrations FILE",
    "For choices, routes, types and a static model: other data than those fitted.",
    INPUT_FILE_OR_DIRECTORY,
)
@declare_option(
    "--attribute NAME",
    "For elasticities: the feature or column that rises by 1%. For a skim: a link column.",
)
@declare_option(
    "--changed LABEL ...", "For elasticities: its action or link; by default each.", parser=list
)
@declare_option("--by-type", "For a fit with --types: each type's rows, not their mean.")
@options.select_option
@options.demand_option
@options.table_output_option
@choice_options
@options.declare_section(
    "Static choice, with --formula and --action",
    declare_option("--formula TEXT", "With --demonstrations: the fitted formula."),
    declare_option("--actions LABELS", "With --wide: as a,b,c.", parser=parsing.parse_labels),
)
@options.column_options
@options.demonstration_options
def run_predict(fit_path: str, table: str | None, output: str | None, **values: object) -> None:
    """Write the predictions of a saved fit as a table.

    \b
    policy    the probability of each action in each state
    rewards   the reward of each action in each state
    choices   observed against predicted shares, in the observed states
    flows     for roads: the trips on each link, as observed or for --demand
    turn_flows, select_link_flows, select_link_trips, skim, welfare
              for roads: see --select and --attribute
    routes    for roads: the probability of each trip's route
    elasticities  the response of each share or flow to --attribute
    episodes  the log-likelihood of each fitted episode
    types     each person's posterior probability of each latent type
    optima    the local optima of a fit with --types

    Options for columns describe --demonstrations, and name the columns that are written.
    """
    joint_fit, provided = load_fit(fit_path), ProvidedOptions(**values)
    fit = joint_fit.reward_fit
    available = _NETWORK_TABLES if find_network(fit.model) else _TABULAR_TABLES
    available, table = available + _COMMON_TABLES, table or available[0]
    if table not in available:
        raise InputError(f"This fit has no table of {table}. It has {', '.join(available)}.")
    column_options, circumstance = (
        "" if find_network(fit.model) else "state action step",
        f"to the {table}",
    )
    if table != "elasticities":
        provided.check_absent("changed" + " attribute" * (table != "skim"), circumstance)
    if not table.startswith("select_link"):
        provided.check_absent("select", circumstance)
    if table == "elasticities":
        if "attribute" not in provided:
            raise InputError("Elasticities need an attribute. Give --attribute NAME.")
        arguments = _pop_options(provided, "attribute changed level")
        if is_logit(fit.model) and "demonstrations" in provided:
            arguments["model"] = load_logit(provided.pop("demonstrations"), provided)
        else:
            provided.check_only(column_options, circumstance)
        frame = fit.compute_elasticities(**arguments)
    elif table == "episodes":
        provided.check_only("", circumstance)
        frame = fit.episode_log_likelihoods.reset_index()
    elif table == "optima":
        provided.check_only("", circumstance)
        frame = joint_fit.local_optima
    elif table in ("choices", "routes", "types"):
        names = "level intervals demand by_type" + " by" * (table != "choices")
        provided.check_absent(names, circumstance)
        by, path = provided.pop("by", None), provided.pop("demonstrations", None)
        if path is None:
            provided.check_only(column_options, "without --demonstrations")
        data = (
            validate_demonstrations(fit.demonstrations)
            if path is None
            else load_demonstrations(fit.model, path, provided)
        )
        if table == "types":
            frame = fit.predict_types(data).add_prefix("type_").reset_index()
        elif table == "choices":
            frame = fit.choices(data, by=by)
        else:
            frame = _tabulate_route_probabilities(fit, data)
    elif is_logit(fit.model) and "demonstrations" in provided:
        arguments = _pop_options(provided, "level intervals")
        model = load_logit(provided.pop("demonstrations"), provided)
        frame = fit.predict(table, model=model, **arguments)
    else:
        demand_options = (
            f"demand select attribute by {TEXT_FILE_OPTIONS if 'demand' in provided else ''}"
            if table in _NETWORK_TABLES
            else ""
        )
        provided.check_only(
            f"level intervals by_type {column_options} {demand_options}", circumstance
        )
        if not provided.get("intervals", True):
            provided.check_absent("level", "with --no-intervals")
        with show_elapsed_time("Predicting"):
            frame = _compute_predictions(fit, table, provided)
    if "step" in frame:
        frame["step"] += fit.demonstrations.origin
    write_table(rename_columns(frame, provided.select_options(column_options)), output)


def _pop_options(provided: ProvidedOptions, names: str) -> dict[str, Any]:
    return {name: provided.pop(name) for name in names.split() if name in provided}


def _compute_predictions(fit: Fit, table: str, provided: ProvidedOptions) -> pd.DataFrame:
    """Return the policy, the rewards or one of a network's tables."""
    arguments = provided.select_options("level intervals by_type") | provided.pop_table_options()
    if "demand" in provided and (network := find_network(fit.model)):
        demand, file_options = load_demand(network, provided)
        arguments |= {"start": demand, **file_options}
    return fit.predict(table, **arguments)


def _tabulate_route_probabilities(fit: Fit, trips: Demonstrations) -> pd.DataFrame:
    if not is_network(fit.model):
        raise InputError("Routes are for one road network. Use --table episodes.")
    log_probabilities = fit.solution.log_probabilities(trips)
    return log_probabilities.reset_index().assign(probability=np.exp(log_probabilities.to_numpy()))
