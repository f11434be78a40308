"""Documents for counterfactuals, discount profiles and cross-validation."""

import math
from collections.abc import Sequence

import pandas as pd

from fastirl.report.summary import format_estimate
from fastirl.report.tables import Document, TextTable

_MAX_ROWS = 20
_MAX_COLUMNS = 6


def build_counterfactual_document(
    model: str,
    welfare: pd.DataFrame | None,
    shares: pd.DataFrame | None,
    tables: list[str],
    level: float,
    *,
    long_run_shares: pd.DataFrame | None,
    is_discounted: bool,
    error_sources: Sequence[str],
    notes: Sequence[str],
) -> Document:
    """Return a document with a counterfactual's `long_run_shares`, `welfare` and `shares`.

    `is_discounted` applies to `shares`. `error_sources` names the estimates in the intervals.
    """
    rows, remarks, notes = [], [], list(notes)

    def append_table_rows(title: str, table: pd.DataFrame) -> None:
        columns = ["before", "after", "change", "change_se", "change_lower", "change_upper"]
        shown = table.head(_MAX_ROWS)
        keys = shown.iloc[:, : list(shown.columns).index("before")].itertuples(index=False)
        for key, numbers in zip(keys, shown[columns].to_numpy(), strict=True):
            rows.append(_format_change_row(f"{title} of {': '.join(map(str, key))}", *numbers))
        if len(table) > len(shown):
            rows.append([f"and {len(table) - len(shown):,} more"])
        remarks.extend(shown["remark"])

    if long_run_shares is not None:
        append_table_rows("long-run share", long_run_shares)
        notes.append("A long-run share is the action's limiting, undiscounted rate per step.")
    if welfare is not None and "before" in welfare:  # a pool has a row for each model
        append_table_rows("welfare", welfare)
    elif welfare is not None:
        change = welfare.loc["change"]
        rows.append(
            _format_change_row("welfare", *welfare["estimate"], *change[["se", "lower", "upper"]])
        )
        remarks += list(welfare["remark"])
    if shares is not None:
        append_table_rows("discounted share" if is_discounted else "share", shares)
        if is_discounted:
            notes.append(
                "A discounted share weights step t by discount^t, so it depends most on the first "
                "steps from the start."
            )
    header = ["", "before", "after", "change", "std. error", f"[{100 * level:g}%", "interval]"]
    notes = [" ".join(notes)] if notes else []
    notes += [
        f"A question mark stands for a number that{remark.removeprefix('not determined:')}, "
        "which the data do not determine."
        for remark in dict.fromkeys(remarks)
        if remark.startswith("not determined")
    ]
    subject = "The interval is for the change. It" if rows else "In the tables, each interval"
    notes.append(
        f"{subject} reflects the error in {' and '.join(error_sources)}, and takes the rest of "
        f"both models as known. Tables: {', '.join(tables)}."
    )
    return Document(
        [f"Counterfactual: {model}", *([TextTable(header, rows)] if rows else []), *notes]
    )


def build_discount_document(
    table: pd.DataFrame, coefficients: pd.DataFrame, conclusion: str
) -> Document:
    """Return a table with one row per discount, and a column for each of the first coefficients."""
    feature_count = len(coefficients) // len(table)
    names = list(coefficients["feature"][:feature_count])
    values, errors = (
        coefficients[column].to_numpy().reshape(-1, feature_count) for column in ("estimate", "se")
    )
    rows = [
        [f"{discount:.6g}", f"{log_likelihood:.3f}"]
        + [
            f"{format_estimate(value, error)} ({format_estimate(error, error)})"
            if error < math.inf
            else "?"
            for value, error in zip(theta[:_MAX_COLUMNS], se, strict=False)
        ]
        for discount, log_likelihood, theta, se in zip(
            table["discount"], table["log_likelihood"], values, errors, strict=True
        )
    ]
    notes = [conclusion]
    lower, upper = (
        coefficients[column].to_numpy().reshape(-1, feature_count) for column in ("lower", "upper")
    )
    changes_sign = (lower > 0).any(axis=0) & (upper < 0).any(axis=0)
    if sign_changing := [
        name for name, is_selected in zip(names, changes_sign, strict=True) if is_selected
    ]:
        notes.append(
            f"The sign depends on the discount for: {', '.join(sign_changing[:_MAX_ROWS])}."
        )
    legend = "Standard errors, in parentheses, take each discount as known."
    if (errors[:, :_MAX_COLUMNS] == math.inf).any():
        legend += " A question mark is a coefficient that is not determined there."
    if feature_count > _MAX_COLUMNS:
        legend += f" `coefficients` has the other {feature_count - _MAX_COLUMNS:,}."
    return Document(
        [TextTable(["discount", "log-likelihood", *names[:_MAX_COLUMNS]], rows), *notes, legend]
    )


def build_cross_validation_document(
    table: pd.DataFrame, score: float, error: float, unit: str
) -> Document:
    """Return the mean `score`, its standard `error`, and a table with one row per fold."""
    rows = [
        [str(fold), f"{decisions:,.10g}", f"{held_out_score:.4f}", f"{training_score:.4f}", status]
        for fold, decisions, held_out_score, training_score, status in table.head(
            _MAX_ROWS
        ).itertuples()
    ]
    if len(table) > len(rows):
        rows.append([f"and {len(table) - len(rows):,} more"])
    blocks = [
        f"Cross-validation over {len(table):,} folds of {unit}: log-likelihood "
        f"{format_estimate(score, error)} per decision "
        f"(standard error {format_estimate(error, error)})",
        TextTable(["fold", "decisions", "held out", "fitted", "status"], rows),
    ]
    if unbounded := (table["status"] == "unbounded").sum():
        blocks.append(
            f"Without {unbounded:,} of the folds no finite estimate exists, so their scores depend "
            "on where the solver stopped. Set `penalty` to get finite estimates."
        )
    return Document(blocks)


def _format_change_row(name: str, *numbers: float) -> list[str]:
    """Format `numbers`: before, after, change, standard error, lower and upper limit."""
    error = numbers[3]
    # A standard error at the level of rounding error must not set the number of digits.
    scale = error if error > 1e-9 * max(abs(numbers[0]), abs(numbers[1])) else math.inf
    return [
        name,
        *("?" if math.isnan(number) else format_estimate(number, scale) for number in numbers),
    ]
