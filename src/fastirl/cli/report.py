"""The `fastirl report` command."""

import click

from fastirl.cli import options, parsing
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import ProvidedOptions, load_fit
from fastirl.cli.options import declare_option
from fastirl.cli.output import (
    get_fit_statistics,
    print_json,
    show_elapsed_time,
)
from fastirl.cli.paths import INPUT_FILE, OUTPUT_FILE
from fastirl.report.optional import check_plotting_installed


@click.command("report", cls=FastirlCommand)
@click.argument("fit_path", metavar="FIT", type=INPUT_FILE)
@declare_option(
    "--output FILE", "Write the summary and plots as one HTML page.", OUTPUT_FILE, short_flag="-o"
)
@declare_option("--title TEXT", "The page's heading.")
@declare_option(
    "--grid ROWSxCOLUMNS",
    "Grid layout of the states, for the heatmaps.",
    parser=parsing.parse_grid_shape,
)
@options.json_option
def run_report(fit_path: str, output: str | None, as_json: bool, **values: object) -> None:
    """Show a saved fit, as text or as an HTML page.

    \b
    Example:
      fastirl report bus.fit --output bus.html
    """
    provided = ProvidedOptions(**values)
    if output is None:
        provided.check_only("", "without --output")
    else:
        check_plotting_installed()
    fit = load_fit(fit_path)
    if output is not None:
        with show_elapsed_time(f"Writing {output}"):
            fit.report(output, **provided)
    if as_json:
        print_json(get_fit_statistics(fit))
    elif output is None:
        click.echo(fit.summary())
