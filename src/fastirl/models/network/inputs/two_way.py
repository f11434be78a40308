"""Two-way streets given in one row.

If any row is two-way, every link is labeled (link, 1) from `from_node` to `to_node`, or (link, -1)
in reverse. The label of a row alone then stands for each of its directions.
"""

import numpy as np

from fastirl.data.ragged import factorize_labels
from fastirl.io.derived_columns import match_rows
from fastirl.io.headers import find_column_name
from fastirl.io.table import Table
from fastirl.io.typed_columns import read_typed_column
from fastirl.utils.arrays import Bools, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


def read_two_way_rows(links: Table, two_way: bool | str | None) -> Bools:
    """Return the mask of two-way rows, by the argument `two_way` or a GMNS column `directed`."""
    if two_way is None:
        is_gmns = all(
            find_column_name(name, links.column_names) for name in ("from_node_id", "directed")
        )
        return ~_read_flags(links, "directed", required=False) if is_gmns else np.zeros(0, bool)
    if isinstance(two_way, bool | np.bool_):
        return np.full(len(links), two_way)
    if not isinstance(two_way, str):
        raise InputError(
            "`two_way` must be True, the name of a column of `links`, or a condition such as "
            '"oneway == 0".'
        )
    if find_column_name(two_way, links.column_names):
        return _read_flags(links, two_way, required=True)
    return match_rows(links, two_way, "two_way")


def find_directed_links(links: Labels, labels: Labels) -> Ints:
    """Return the forward and the reverse link, (n, 2), that each of `labels` may mean; else -1."""
    indices = np.column_stack([links.find_indices(labels), np.full(len(labels), -1)])
    if len(unknown := np.flatnonzero(indices[:, 0] < 0)) and has_directions(links):
        codes, rows = factorize_labels(np.fromiter((link[0] for link in links.array), object))
        by_row = np.full((len(rows) + 1, 2), -1)
        by_row[codes, find_reversed_links(links).astype(int)] = np.arange(len(links))
        indices[unknown] = by_row[rows.find_indices(labels[index] for index in unknown)]
    return indices


def has_directions(links: Labels) -> bool:
    """Return whether the labels are pairs of a row's label and a direction."""
    return all(type(link) is tuple and link[1:] in ((1,), (-1,)) for link in links)


def find_reversed_links(links: Labels) -> Bools:
    """Return the mask of links whose direction is -1."""
    if not has_directions(links):
        return np.zeros(len(links), bool)
    return np.array([link[1] < 0 for link in links.array])


def read_directed_links(table: Table, name: str, links: Labels) -> Ints:
    """Return `find_directed_links` for column `name`, rejecting an unknown label."""
    column = table.read_labels(name)
    candidates = find_directed_links(links, column.labels)[column.codes]
    table.check_rows(
        candidates[:, 0] < 0,
        lambda row: (
            f"{name} is {column[row]!r}, which is not among the links of the network."
            f"{links.format_suggestion(column[row])} Correct the label."
        ),
    )
    return candidates if candidates[:, 1].max() >= 0 else candidates[:, :1]


def _read_flags(links: Table, name: str, *, required: bool) -> Bools:
    """Return a column of booleans. Unless `required`, a cell may be empty, and is then true."""
    cells = links.read_labels(name, required=required)
    if not len(cells.values):
        return np.ones(len(links), bool)
    values = np.where(cells.codes < 0, 1, read_typed_column(links, name, required=False))
    links.check_rows(
        (values != 0) & (values != 1),
        lambda row: (
            f"{name} is {cells[row]!r}. Write true or false, or pass a condition such as "
            f'two_way="{name} == {cells[row]!r}".'
        ),
    )
    return values == 1
