"""The `fastirl fit` command."""

import os
from contextlib import nullcontext

import click

from fastirl.cli import options, output, parsing
from fastirl.cli.choices import choice_options
from fastirl.cli.command import FastirlCommand
from fastirl.cli.latent_types import TYPE_OPTION_NAMES, check_type_options, fit_types, type_options
from fastirl.cli.loading import ProvidedOptions, load_model_and_demonstrations
from fastirl.cli.options import declare_choice, declare_option
from fastirl.cli.paths import INPUT_FILE_OR_DIRECTORY, OUTPUT_FILE
from fastirl.report.optional import check_plotting_installed
lazy from fastirl.losses.executors import connect_scheduler

_FIT_OPTION_NAMES = (
    "method",
    "radius",
    "penalty",
    "fixed",
    "bounds",
    "estimate_discount",
    "errors",
    "draws",
    "seed",
    "checkpoint",
)


@click.command("fit", cls=FastirlCommand)
@click.argument("demonstrations", type=INPUT_FILE_OR_DIRECTORY)
@options.fit_output_options
@options.json_option
@options.tabular_options
@options.transition_estimation_options
@options.declare_section(
    "Real-valued states",
    declare_option(
        "--model-free",
        "Fit without any transitions. Takes --formula or --feature over the --state columns.",
    ),
)
@options.network_options
@choice_options
@options.reward_options
@options.declare_section(
    "A model of states and actions",
    declare_option("--traits COLUMN ...", "A covariate that the features use.", parser=list),
)
@options.declare_section(
    "The estimator",
    declare_choice("--method", "mle|minmax", "Maximum likelihood (the default) or Min-Max."),
    declare_choice("--errors", "robust|sandwich|hessian|bhhh|bootstrap", "Robust by default."),
    declare_option("--radius NUMBER", "Constrain the norm |theta| to at most this.", float),
    declare_option("--penalty NUMBER", "Add penalty / 2 * |theta|^2 to the mean loss.", float),
    declare_option(
        "--fixed NAME=NUMBER ...",
        "Hold a coefficient at a value.",
        parser=parsing.parse_named_numbers,
    ),
    declare_option(
        "--bounds NAME=LOWER,UPPER ...",
        "Constrain a coefficient. Leave a side empty for no bound, as in cost=,0.",
        parser=parsing.parse_bounds,
    ),
    declare_option("--estimate-discount", "Estimate the discount too, starting from --discount."),
    declare_option("--draws N", "Bootstrap resamples; 500 by default.", int),
    declare_option("--seed N", "Seed of the bootstrap and of --starts; 0 by default.", int),
)
@type_options
@options.declare_section(
    "Long fits",
    declare_option(
        "--checkpoint FILE", "Save the last iterate here; the same command resumes.", OUTPUT_FILE
    ),
    declare_option(
        "--scheduler ADDRESS", "Distribute the work over this Dask scheduler's workers."
    ),
)
@options.column_options
@options.demonstration_options
def run_fit(
    demonstrations: str,
    save: str | None,
    report: str | None,
    as_json: bool,
    scheduler: str | None,
    **values: object,
) -> None:
    """Fit a reward to a table of decisions or of trips.

    DEMONSTRATIONS has the columns episode, step, state and action; for a road network, trip, step
    and link. Tables may be CSV, TSV, Parquet, Excel or Stata files, and are matched by their
    labels. It may be a directory of Parquet files, which with --transitions are read one at a
    time. An option marked ... may be repeated.

    \b
    With a table of transitions:
      fastirl fit choices.csv --transitions transitions.csv --features features.csv --horizon 20
    With transitions estimated from the same table:
      fastirl fit choices.csv --formula 'C(action) + action:state' --discount 0.95
    With real-valued states:
      fastirl fit log.csv --model-free --state x --state v --formula 'I(x**2)' --discount 0.95
    One choice in each case, with a row for each alternative:
      fastirl fit modes.csv --case trip --action mode --formula 'C(mode) + time + cost'
    On a road network:
      fastirl fit trips.csv --links links.csv --nodes nodes.csv --use length --use left_turn
    """
    fit_options = ProvidedOptions(**{name: values.pop(name) for name in _FIT_OPTION_NAMES})
    types = ProvidedOptions(**{name: values.pop(name) for name in TYPE_OPTION_NAMES})
    check_type_options(types, fit_options)
    if report is not None:
        check_plotting_installed()
    if os.path.isdir(demonstrations) and values["transitions"] is not None:
        ProvidedOptions(save=save).check_absent(
            "save", "to a directory of parts, which is read out of core"
        )
    with nullcontext() if scheduler is None else connect_scheduler(scheduler) as client:
        model, data = load_model_and_demonstrations(demonstrations, ProvidedOptions(**values))
        fit_options |= ProvidedOptions(executor=client)
        result, comparison = fit_types(model, data, types, fit_options)
        # Write the files first, so that a broken pipe on stdout cannot lose them.
        output.write_fit_outputs(result, save, report)
        if as_json:
            statistics = output.get_fit_statistics(result)
            if comparison:
                statistics["types"] = comparison.table.reset_index().to_dict("records")
            output.print_json(statistics)
        else:
            click.echo(f"{comparison}\n\n{result.summary()}" if comparison else result.summary())
