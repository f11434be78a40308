"""The `fastirl scenario` command."""

import click

from fastirl.cli import options, parsing
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import (
    TEXT_FILE_OPTIONS,
    ProvidedOptions,
    build_model,
    find_network,
    load_demand,
    load_fit,
)
from fastirl.cli.options import declare_choice, declare_option
from fastirl.cli.output import show_elapsed_time, write_table
from fastirl.cli.paths import INPUT_FILE
from fastirl.utils.exceptions import InputError
lazy from fastirl.analysis.counterfactual import Counterfactual
lazy from fastirl.analysis.scenario import Scenario, run_scenario

_SCENARIO_OPTIONS = "close ban add theta demand"


def _parse_increments(texts: tuple[str, ...]) -> dict[str, dict[str, float]]:
    """Return the argument `add` from several NAME:LINK=NUMBER."""
    increments: dict[str, dict[str, float]] = {}
    for key, amount in parsing.parse_assignments(texts, float, "NAME:LINK=NUMBER").items():
        name, _, link = key.partition(":")
        if not (name and link):
            raise click.BadParameter(f"{key!r} is not NAME:LINK, such as toll:17.")
        increments.setdefault(name, {})[link] = amount
    return increments


@click.command("scenario", cls=FastirlCommand)
@click.argument("fit_path", metavar="[FIT]", type=INPUT_FILE, required=False)
@declare_option("--close LINK ...", "A link to close.", parser=list)
@declare_option("--ban FILE", "Table of from_link, to_link: turns to ban.", INPUT_FILE)
@declare_option(
    "--add NAME:LINK=NUMBER ...",
    "Add to a link's attribute. A new one, such as a toll, needs a --theta.",
    parser=_parse_increments,
)
@declare_option(
    "--theta NAME=VALUE ...",
    "A coefficient; with FIT, after the change, and it may be such as 'minutes / 0.2'.",
    parser=parsing.parse_expressions,
)
@options.demand_option
@declare_choice(
    "--table", "|".join([*options.NETWORK_TABLES, "stranded"]), "Write this table, not the summary."
)
@options.select_option
@declare_option("--attribute COLUMN", "For the skim: a numeric column of the links.")
@declare_option("--by COLUMN ...", "A covariate whose groups are reported separately.", parser=list)
@declare_option("--level NUMBER", "Confidence level; 0.95 by default.", float)
@options.table_output_option
@options.network_options
@options.reward_options
@options.column_options
def run_scenario_command(
    fit_path: str | None, table: str | None, output: str | None, **values: object
) -> None:
    """Compare a road network before and after closures, bans and tolls.

    Give a saved FIT, for intervals; or a network, with --demand and a borrowed --theta for each
    feature.

    \b
    Example:
      fastirl scenario town.fit --add toll:17=2.5 --theta 'toll=minutes / 0.2' --table flows
    """
    provided = ProvidedOptions(**values)
    if table is None:
        provided.check_absent("select attribute by", "without --table")
    table_options = provided.pop_table_options()
    with show_elapsed_time("Solving the scenario"):
        result = _solve_scenario(fit_path, provided)
        if table is None and output is None:
            click.echo(result.summary())
            return
        frame = result.table(table or "flows", **table_options)
    write_table(frame if "before" in frame else frame.reset_index(names="scenario"), output)


def _solve_scenario(fit_path: str | None, provided: ProvidedOptions) -> Counterfactual | Scenario:
    fit = None if fit_path is None else load_fit(fit_path)
    if fit is not None:
        provided.check_only(f"{_SCENARIO_OPTIONS} level {TEXT_FILE_OPTIONS}", "to a saved fit")
    elif not (provided.has_network and "theta" in provided and "demand" in provided):
        raise InputError("Give a saved fit, or else --links, --demand and --theta.")
    model = fit.model if fit else build_model(provided, extra_network_options=_SCENARIO_OPTIONS)
    if (network := find_network(model)) is None:
        raise InputError("This fit is not of a road network. Use `counterfactual` in Python.")
    arguments = provided.select_options(f"close ban add {TEXT_FILE_OPTIONS}")
    if "demand" in provided:
        arguments["start"] = load_demand(network, provided)[0]
    if fit is not None:
        return fit.counterfactual(**provided.select_options("theta level"), **arguments)
    assignments = [f"{name}={value}" for name, value in provided["theta"].items()]
    return run_scenario(model, parsing.parse_named_numbers(assignments), **arguments)
