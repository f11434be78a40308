"""The `fastirl reproduce` command."""

import sys

import click

from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import ProvidedOptions
from fastirl.cli.options import declare_option
lazy from fastirl.experiments.runner import EXPERIMENTS, reproduce


@click.command("reproduce", cls=FastirlCommand)
@click.argument("output_directory", type=click.Path(file_okay=False), default="experiments")
@declare_option("--only NAME ...", "Run this experiment; by default all.")
@declare_option("--quick", "Use 1% of the replications: a smoke test only.")
@declare_option("--seed N", "Random seed; 0 by default.", int)
def run_reproduce(output_directory: str, **values: object) -> None:
    """Run the experiments that test the paper's claims.

    Tables and figures are written to OUTPUT_DIRECTORY, by default ./experiments, and replace files
    of the same names. It takes several minutes, and needs the plot extra.

    \b
    rates       error against the number of episodes
    estimators  Min-Max against likelihood, as transition noise increases
    scaling     the effects of horizon, dimension and temperature
    cloning     reward learning against behavioral cloning
    guarantees  the paper's bounds, the certificate and planned sample sizes
    sepsis      clinicians as a real, misspecified expert
    continuum   the rate with continuous states and actions
    """
    provided = ProvidedOptions(**values)
    tables = reproduce(output_directory, progress=sys.stderr.isatty(), **provided)
    figures = dict.fromkeys(provided.get("only", EXPERIMENTS))
    click.echo(f"Wrote to {output_directory}:")
    for name in [*(f"{name}.png" for name in figures), *(f"{name}.csv" for name in tables)]:
        click.echo(f"  {name}")
