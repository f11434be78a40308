"""The summary of a fit as plain text."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from fastirl.utils.formatting import sanitize_line

_LINE_WIDTH = 88
COEFFICIENT_HEADER = ("feature", "estimate", "std. error", "z", "p", "[95%", "interval]")
COMBINATIONS_HEADING = "determined only in combination:"


@dataclass(frozen=True)
class CoefficientRow:
    """A coefficient, or a combination of them. A `remark` replaces its interval."""

    name: str
    estimate: float
    standard_error: float
    p_value: float
    lower: float
    upper: float
    remark: str = ""


@dataclass(frozen=True)
class NoteTable:
    """A table among the notes of a summary, with formatted cells."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        rows = [[*map(sanitize_line, row)] for row in (self.header, *self.rows)]
        return "\n".join(align_columns(rows))


@dataclass(frozen=True)
class FitSummary:
    """The heading lines, coefficient rows and notes of a fit's summary."""

    heading: Sequence[str]
    coefficients: Sequence[CoefficientRow]
    combinations: Sequence[CoefficientRow]
    notes: Sequence[str | NoteTable]

    def __str__(self) -> str:
        rows = [list(COEFFICIENT_HEADER)]
        rows += [format_coefficient_cells(row) for row in (*self.coefficients, *self.combinations)]
        lines = align_columns(rows)
        if self.combinations:
            lines.insert(1 + len(self.coefficients), COMBINATIONS_HEADING)
        notes = [
            wrap_paragraph(note) if isinstance(note, str) else str(note) for note in self.notes
        ]
        return "\n\n".join(["\n".join(map(sanitize_line, self.heading)), "\n".join(lines), *notes])


def wrap_paragraph(text: str) -> str:
    """Return `text` sanitized and wrapped to the line width."""
    return textwrap.fill(sanitize_line(text), _LINE_WIDTH, break_on_hyphens=False)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines, with the first column left-aligned and the rest right-aligned.

    In a row that is shorter than the first, the last cell is a remark and is not aligned.
    """
    column_count = len(rows[0])
    aligned_rows = [row if len(row) == column_count else row[:-1] for row in rows]
    widths = [max(len(row[i]) for row in aligned_rows if i < len(row)) for i in range(column_count)]
    return [
        "   ".join(
            [
                cells[0].ljust(widths[0]),
                *map(str.rjust, cells[1:], widths[1:], strict=False),
                *row[len(cells) :],
            ]
        )
        for row, cells in zip(rows, aligned_rows, strict=True)
    ]


def format_estimate(value: float, scale: float) -> str:
    """Format `value` with four decimals, or more if a number of magnitude `scale` needs them."""
    if not math.isfinite(value):
        return str(value)
    magnitude = scale if 0 < scale < math.inf else 1.0
    if magnitude < 1e-5 or abs(value) >= 1e8:
        return f"{value:.4e}"
    return f"{value:.{max(4, 2 - math.floor(math.log10(magnitude)))}f}"


def format_coefficient_cells(row: CoefficientRow) -> list[str]:
    """Return the cells under `COEFFICIENT_HEADER`; fewer if the row has a remark."""
    name = sanitize_line(row.name)
    if row.remark:
        error = "inf" if row.standard_error else "-"
        return [name, format_estimate(row.estimate, math.inf), error, sanitize_line(row.remark)]
    z_score = f"{row.estimate / row.standard_error:.2f}" if row.standard_error else "-"
    p_value = (
        "<0.001" if row.p_value < 0.001 else f"{row.p_value:.3f}" if row.standard_error else "-"
    )
    estimate, error, lower, upper = (
        format_estimate(value, row.standard_error)
        for value in (row.estimate, row.standard_error, row.lower, row.upper)
    )
    return [name, estimate, error, z_score, p_value, lower, upper]
