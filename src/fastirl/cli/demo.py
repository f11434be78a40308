"""The `fastirl demo` command."""

from pathlib import Path

import click

from fastirl.cli import options, output
from fastirl.cli.command import FastirlCommand
from fastirl.cli.loading import ProvidedOptions
from fastirl.report.optional import check_plotting_installed
from fastirl.utils.exceptions import InputError
lazy import fastirl.datasets as datasets
lazy from fastirl.api.fitting import fit
lazy from fastirl.api.result import Fit
lazy from fastirl.utils.files import open_atomic

_DATASET_TITLES = frozendict(
    {
        "bus": "When to replace a bus engine: group 4 of Rust (1987)",
        "careers": "School, work or home: the young men of Keane and Wolpin (1997)",
        "mice": "Mice in a labyrinth: Rosenberg, Zhang, Perona and Meister (2021)",
        "sepsis": "Clinicians in ICU-Sepsis: Choudhary, Gupta and Thomas (2024). "
        "No clinical guidance",
        "town": "Route choice in a generated town",
    }
)


@click.command("demo", cls=FastirlCommand)
@click.argument("name", type=click.Choice(list(_DATASET_TITLES)), default="bus")
@options.fit_output_options
@options.json_option
@options.declare_option(
    "--copy DIRECTORY", "Copy the data files there instead of fitting.", click.Path(file_okay=False)
)
def run_demo(
    name: str, save: str | None, report: str | None, as_json: bool, copy: str | None
) -> None:
    """Fit a data set that is bundled with fastirl.

    The default, bus, reproduces Rust's published estimates. Only town is synthetic.
    """
    if copy is not None:
        provided = ProvidedOptions(save=save, report=report, as_json=as_json or None)
        provided.check_only("", "with --copy")
        _copy_dataset(name, Path(copy))
        return
    if report is not None:
        check_plotting_installed()
    loaders = {
        "bus": datasets.bus,
        "careers": datasets.careers,
        "mice": datasets.mice,
        "sepsis": datasets.sepsis,
        "town": datasets.town,
    }
    model, demonstrations = loaders[name]()
    # Rust reports BHHH errors.
    result = fit(model, demonstrations, errors="bhhh" if name == "bus" else "robust")
    output.write_fit_outputs(result, save, report)
    if as_json:
        output.print_json(output.get_fit_statistics(result))
        return
    click.echo(f"{_DATASET_TITLES[name]}\n\n{result.summary()}")
    if name == "bus":
        theta, se = datasets.TABLE_IX[(4,), 0.9999]
        _print_reference_comparison(
            result, "Rust, Table IX", {k: f"{theta[k]:.4f} ({se[k]:.3f})" for k in theta}
        )
    elif name == "town":
        _print_reference_comparison(
            result, "the truth", {k: f"{value:.4f}" for k, value in datasets.TOWN_THETA.items()}
        )


def _print_reference_comparison(result: Fit, heading: str, reference: dict[str, str]) -> None:
    """Print the estimates beside `reference`: the formatted value of each coefficient."""
    width = max(map(len, reference)) + 1
    click.echo(f"\n{'':{width}}{'fastirl':>18}{heading:>20}")
    for name, expected in reference.items():
        estimate = f"{result.theta[name]:.4f} ({result.se[name]:.3f})"
        click.echo(f"{name:{width}}{estimate:>18}{expected:>20}")


def _copy_dataset(name: str, output_directory: Path) -> None:
    """Write the files of data set `name` to `output_directory`, without overwriting any."""
    if name == "town":
        tables = *datasets.town_tables(), datasets.town()[1].to_table()
        files = dict(zip(("links.csv", "nodes.csv", "trips.csv"), tables, strict=True))
    else:
        files = {path.name: path for path in sorted(datasets.folder(name).iterdir())}
    for target in map(output_directory.joinpath, files):
        if target.exists() or target.is_symlink():
            raise InputError(f"{target} exists already. Give another directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    for target, source in zip(map(output_directory.joinpath, files), files.values(), strict=True):
        if isinstance(source, Path):
            with open_atomic(target) as file:
                file.write(source.read_bytes())
        else:
            output.write_table(source, str(target))
        click.echo(target)
