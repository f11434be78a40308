"""`reproduce`: run the experiments, and write their tables and figures."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from fastirl.experiments import cloning, continuum, estimators, guarantees, rates, scaling, sepsis
from fastirl.experiments.experiment import CaseContext, ResultTables
from fastirl.report.delimited import write_csv
from fastirl.report.optional import check_plotting_installed
from fastirl.utils.arrays import validate_integer, validate_option
from fastirl.utils.exceptions import FitWarning, InputError
from fastirl.utils.files import open_atomic
from fastirl.utils.progress import track_progress
from fastirl.utils.typing import FilePath

# An experiment's index is part of its seeds, so append new ones at the end.
_EXPERIMENTS_BY_NAME = frozendict(
    rates=rates.EXPERIMENT,
    estimators=estimators.EXPERIMENT,
    scaling=scaling.EXPERIMENT,
    cloning=cloning.EXPERIMENT,
    guarantees=guarantees.EXPERIMENT,
    sepsis=sepsis.EXPERIMENT,
    continuum=continuum.EXPERIMENT,
)
EXPERIMENTS = tuple(_EXPERIMENTS_BY_NAME)
"""The names of the experiments."""


def reproduce(
    folder: FilePath,
    *,
    only: str | Iterable[str] | None = None,
    seed: int = 0,
    quick: bool = False,
    progress: bool | None = None,
) -> dict[str, pd.DataFrame]:
    """Run the experiments, and write `<table>.csv` and `<experiment>.png`.

    Parameters
    ----------
    folder : str or PathLike
        The output directory, created if necessary. Files of the same names are replaced.
    only : str or iterable of str, optional
        A subset of `EXPERIMENTS`. An experiment's results do not depend on which others run.
    seed : int
    quick : bool
        Use 1% of the replications: a smoke test, too few for conclusions.
    progress : bool, optional
        Show a progress bar. By default, only on a terminal.

    Returns
    -------
    dict from str to DataFrame
        The tables, by name.
    """
    check_plotting_installed()
    names = EXPERIMENTS if only is None else [only] if isinstance(only, str) else only
    selected = {
        name: _EXPERIMENTS_BY_NAME[validate_option(name, "only", EXPERIMENTS)] for name in names
    }
    seed, output_directory = validate_integer(seed, "seed", minimum=0), Path(folder)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The directory {str(output_directory)!r} cannot be created: {error.strerror}."
        ) from None

    all_tables: ResultTables = {}
    case_count = sum(len(experiment.cases) for experiment in selected.values())
    with (
        # The experiments count unbounded fits, so their warnings are redundant.
        warnings.catch_warnings(action="ignore", category=FitWarning),
        track_progress(progress, "Experiments", "case", case_count) as on_case,
    ):
        for name, experiment in selected.items():
            rows: dict[str, list[dict[str, object]]] = {}
            for index, case in enumerate(experiment.cases):
                rng = np.random.default_rng([seed, EXPERIMENTS.index(name), index])
                case_rows = case.measure(CaseContext(rng, quick), *case.arguments)
                rows.setdefault(case.table_name, []).extend(case_rows)
                on_case()
            tables = {table_name: pd.DataFrame(records) for table_name, records in rows.items()}
            if experiment.summarize_results is not None:
                tables |= experiment.summarize_results(tables)
            for table_name, table in tables.items():
                write_csv(table, output_directory / f"{table_name}.csv")
            figure = Figure((10, 3.3), dpi=100, layout="constrained")
            experiment.draw_figure(figure, tables)
            with open_atomic(output_directory / f"{name}.png") as file:
                figure.savefig(file, format="png")
            all_tables |= tables
    return all_tables
