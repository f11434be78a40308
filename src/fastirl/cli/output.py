"""Output of the commands: JSON, CSV tables, saved fits and progress."""

import io
import math
import sys
from collections.abc import Generator, Mapping
from contextlib import contextmanager
lazy import json
lazy import threading

import click
lazy import pandas as pd
lazy from tqdm import tqdm

from fastirl.utils.exceptions import InputError
lazy from fastirl.api.result import Fit
lazy from fastirl.base.latent_types import LatentTypes
lazy from fastirl.report.delimited import write_csv

_PROGRESS_DELAY_SECONDS = 2.0
_NON_CSV_SUFFIXES = (
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet", ".pq", ".dta", ".tsv", ".json"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip"),
)


def print_json(document: Mapping[str, object]) -> None:
    """Print strict JSON, in which non-finite numbers become null."""
    click.echo(json.dumps(_replace_non_finite(document)))


def _replace_non_finite(value: object) -> object:
    if isinstance(value, list):
        return [*map(_replace_non_finite, value)]
    if isinstance(value, Mapping):
        return {str(key): _replace_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def get_fit_statistics(fit: Fit) -> dict[str, object]:
    """Return the JSON fields of a fit."""
    types = (
        {"type_shares": fit.type_shares.tolist()} if fit.model.get_capability(LatentTypes) else {}
    )
    return {
        "theta": fit.theta.to_dict(),
        "se": fit.se.to_dict(),
        "log_likelihood": fit.log_likelihood,
        "status": fit.status,
        **types,
    }


def write_fit_outputs(fit: Fit, save_path: str | None, report_path: str | None) -> None:
    """Write the files of `--save` and `--report`."""
    fit.se  # noqa: B018 (computed first, as the bootstrap has its own progress bar)
    for path, write in ((save_path, fit.save), (report_path, fit.report)):
        if path is not None:
            with show_elapsed_time(f"Writing {path}"):
                write(path)


def write_table(frame: pd.DataFrame, path: str | None) -> None:
    """Write `frame` as CSV to `path`, or the same bytes to standard output if `path` is None."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        write_csv(frame, sys.stdout)
    else:
        with show_elapsed_time(f"Writing {path}"):
            write_csv(frame, path)


def validate_csv_path(path: str) -> str:
    """Return `path`, unless its extension denotes a format other than plain CSV."""
    if path.lower().endswith(_NON_CSV_SUFFIXES):
        raise click.BadParameter("Tables are written as plain CSV. End the name in .csv.")
    return path


def rename_columns(frame: pd.DataFrame, names: Mapping[str, str | list[str]]) -> pd.DataFrame:
    """Rename columns by `names`, and split tuple labels into one column per component."""
    columns: list[tuple[str, pd.Series]] = []
    for key, column in frame.items():
        name = str(key)
        requested = names.get(name, name)
        components = [column]
        may_split = name == "state" or isinstance(requested, list)
        if may_split and isinstance(column.dropna().iloc[0], tuple):
            codes, labels = pd.factorize(column)
            # The code -1 of a missing action selects the final None.
            components = [
                pd.Series([*component, None], dtype=object).take(codes)
                for component in zip(*labels, strict=True)
            ]
            requested = names.get(name, [f"state_{k + 1}" for k in range(len(components))])
        new_names = [requested] if isinstance(requested, str) else requested
        if len(new_names) != len(components):
            raise InputError(
                f"The {name}s have {len(components)} part(s). Give a --{name} for each."
            )
        columns += zip(new_names, components, strict=True)
    if len(dict(columns)) < len(columns):
        raise InputError(
            f"The columns would be {[name for name, _ in columns]}. Give each its own name."
        )
    return pd.DataFrame(
        {name: column.reset_index(drop=True) for name, column in columns}, copy=False
    )


@contextmanager
def show_elapsed_time(description: str) -> Generator[None]:
    """Show the elapsed time on a terminal, during long work that has no countable steps."""
    if not sys.stderr.isatty():
        yield
        return
    finished = threading.Event()
    # Resolve the lazy import in this thread, so that it cannot race with the library's imports.
    create_bar = tqdm

    def update_display() -> None:
        with create_bar(
            desc=description,
            bar_format="{desc} [{elapsed}]",
            delay=_PROGRESS_DELAY_SECONDS,
            leave=False,
        ) as bar:
            while not finished.wait(0.25):
                bar.update()

    thread = threading.Thread(target=update_display, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
