"""The `fastirl compare` command."""

import math
from contextlib import suppress
from dataclasses import asdict, replace

import click
lazy import pandas as pd

from fastirl.cli import options
from fastirl.cli.command import FastirlCommand, print_message
from fastirl.cli.loading import ProvidedOptions, is_network, load_demonstrations, load_fit
from fastirl.cli.options import declare_choice, declare_option
from fastirl.cli.output import get_fit_statistics, print_json, show_elapsed_time
from fastirl.cli.paths import INPUT_FILE, INPUT_FILE_OR_DIRECTORY
from fastirl.utils.exceptions import InputError
lazy from fastirl.analysis.coefficient_table import side_by_side
lazy from fastirl.analysis.comparison import compare
lazy from fastirl.analysis.vuong import vuong_test
lazy from fastirl.api.result import Fit
lazy from fastirl.demonstrations import Trips
lazy from fastirl.models.network.model import RoadNetwork
lazy from fastirl.report.tables import TextTable

_DIVERGENCE_LABELS = frozendict(kl="KL", reverse_kl="reverse KL", hellinger="squared Hellinger")


@click.command("compare", cls=FastirlCommand)
@click.argument("fit_paths", metavar="FIT FIT...", type=INPUT_FILE, nargs=-1, required=True)
@declare_option(
    "--held-out FILE", "Score each fit on these demonstrations.", INPUT_FILE_OR_DIRECTORY
)
@declare_choice("--format", "text|markdown|latex|html", "Text by default.")
@declare_option("--digits N", "Decimal places of the coefficients.", int)
@declare_option("--vuong", "Add Vuong's test of the first fit against each other one.")
@options.json_option
@options.column_options
@options.demonstration_options
def run_compare(
    fit_paths: tuple[str, ...],
    held_out: str | None,
    vuong: bool | None,
    as_json: bool,
    **values: object,
) -> None:
    """Compare saved fits in one table.

    Below the coefficients are the divergences of each fit's trajectory distribution from the first
    fit's, under the first fit's model. Column options describe --held-out.
    """
    layout = ProvidedOptions(format=values.pop("format"), digits=values.pop("digits"))
    provided = ProvidedOptions(**values)
    if as_json:
        layout.check_only("", "with --json")
    if held_out is None:
        provided.check_only("", "without --held-out")
    if len(set(fit_paths)) < max(len(fit_paths), 2):
        raise InputError("Give two or more saved fits, each once.")
    fits = {path: load_fit(path) for path in fit_paths}
    baseline = fits[fit_paths[0]]
    data = None if held_out is None else load_demonstrations(baseline.model, held_out, provided)
    tests = {path: vuong_test(baseline, fits[path]) for path in fit_paths[1:]} if vuong else {}
    divergences = {}
    for path in fit_paths[1:]:
        try:
            with show_elapsed_time(f"Comparing {path}"):
                divergences[path] = _compute_divergences(baseline.reward_fit, fits[path].reward_fit)
        except InputError as error:
            print_message("Warning", f"{path} has no distance from {fit_paths[0]}. {error}")
    if as_json:
        statistics = {
            path: get_fit_statistics(fit)
            | ({} if data is None else {"held_out": fit.score(data)})
            | divergences.get(path, {})
            | ({"vuong": asdict(tests[path])} if path in tests else {})
            for path, fit in fits.items()
        }
        print_json(statistics)
        return
    document = side_by_side(fits, held_out=data, **layout.select_options("digits")).document
    if divergences:
        rows = [
            [path, *("" if math.isnan(value) else f"{value:.4g}" for value in row.values())]
            for path, row in divergences.items()
        ]
        table = TextTable([f"from {fit_paths[0]} to", *_DIVERGENCE_LABELS.values()], rows)
        document = replace(document, blocks=[*document.blocks, table, "KL is in nats per episode."])
    notes = [
        f"{fit_paths[0]} against {path}. {test}".replace("\n", " ") for path, test in tests.items()
    ]
    document = replace(document, blocks=[*document.blocks, *notes])
    renderers = {
        "text": document.to_text,
        "markdown": document.to_markdown,
        "latex": document.to_latex,
        "html": document.to_html,
    }
    click.echo(renderers[layout.get("format", "text")]())


def _compute_divergences(a: Fit, b: Fit) -> dict[str, float]:
    """Return each of `_DIVERGENCE_LABELS` from `a` to `b`; NaN if the family lacks it."""
    if is_network(a.model) != is_network(b.model):
        raise InputError("They are different kinds of model.")
    if is_network(a.model) and is_network(b.model):
        network = max(a.model, b.model, key=lambda model: len(model.names))
        theta_a, theta_b = (_embed_theta(fit, network) for fit in (a, b))
        comparison = compare(network.with_observed_start(a.demonstrations), theta_a, theta_b)
    else:
        comparison = compare(a.model, a, b)
    divergences = dict.fromkeys(_DIVERGENCE_LABELS, math.nan)
    for name in divergences:
        with suppress(InputError):  # not every family has a Hellinger distance
            divergences[name] = getattr(comparison, name)
    return divergences


def _embed_theta(fit: Fit, network: RoadNetwork) -> pd.Series:
    """Return the fit's theta on the features of `network`, which must reproduce its likelihood."""
    theta, trips = fit.theta.reindex(network.names, fill_value=0.0), fit.demonstrations
    assert isinstance(trips, Trips)
    log_likelihood = network.solve(theta).log_probabilities(trips) @ trips.weights
    if not math.isclose(log_likelihood, fit.log_likelihood, rel_tol=1e-9):
        raise InputError("That requires one network, and one fit with all the other's features.")
    return theta
