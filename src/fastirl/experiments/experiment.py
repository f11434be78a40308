"""The description of an experiment: its cases, its summary tables and its figure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.model import Tabular
from fastirl.theory import simulate
from fastirl.utils.arrays import Floats

type ResultRows = Iterator[dict[str, object]]
type ResultTables = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class CaseContext:
    """The random generator of one case, and whether to reduce its replication count."""

    rng: np.random.Generator
    is_quick: bool

    def iter_samples(
        self, model: Tabular, policy: Floats, episode_count: int, replication_count: int
    ) -> Iterator[Demonstrations]:
        """Yield independent samples from `policy`; in quick mode 1% as many, but at least 2."""
        for _ in range(max(replication_count // 100, 2) if self.is_quick else replication_count):
            yield simulate(model, policy, episode_count, seed=self.rng)


class Case(NamedTuple):
    """One call of `measure(context, *arguments)`, whose rows are appended to a table."""

    table_name: str
    measure: Callable[..., ResultRows]
    arguments: tuple[object, ...] = ()


class Experiment(NamedTuple):
    """Cases whose tables make one figure."""

    cases: Sequence[Case]
    """A case's index is part of its seed, so append new cases at the end."""
    draw_figure: Callable[[Figure, ResultTables], None]
    summarize_results: Callable[[ResultTables], ResultTables] | None = None
    """Derives further tables from those of the cases."""
