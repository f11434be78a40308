"""The `fastirl identify` command."""

import click

from fastirl.cli import options
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import ProvidedOptions, build_model, load_fit
from fastirl.cli.output import print_json, show_elapsed_time
from fastirl.cli.paths import INPUT_FILE
lazy from fastirl.analysis.comparison import identify


@click.command("identify", cls=FastirlCommand)
@click.argument("fit_path", metavar="[FIT]", type=INPUT_FILE, required=False)
@options.json_option
@options.model_options
def run_identify(fit_path: str | None, as_json: bool, **values: object) -> None:
    """Report which coefficients are identified.

    For a model, list the directions of theta that change no behavior, which no data can identify.
    For a saved FIT, also list those that its data do not identify.

    \b
    Example:
      fastirl identify --transitions transitions.csv --features features.csv --horizon 20
    """
    provided = ProvidedOptions(**values)
    if fit_path is None:
        model = build_model(provided)
        with show_elapsed_time("Identifying"):
            identification = identify(model)
    else:
        provided.check_only("", "to a saved fit")
        identification = load_fit(fit_path).identification
    determined = [
        name
        for name, is_determined in zip(identification.names, identification.determined, strict=True)
        if is_determined
    ]
    if as_json:
        bases = {"null": identification.null, "combinations": identification.combinations.T}
        vectors = {
            key: [
                dict(zip(identification.names, column.tolist(), strict=True))
                for column in columns.T
            ]
            for key, columns in bases.items()
        }
        print_json({"rank": identification.rank, "determined": determined, **vectors})
        return
    click.echo(identification)
    if (divergent := identification.divergent_directions).size:
        click.echo(f"No finite estimate: {identification.format_affected_names(divergent)}.")
    click.echo(f"Determined: {', '.join(determined) or 'no coefficient on its own'}.")
    for combination in identification.combinations:
        click.echo(f"Determined in combination: {identification.format_combination(combination)}")
