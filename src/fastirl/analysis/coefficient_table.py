"""`side_by_side`: the coefficients and statistics of several fits in one table."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from fastirl.analysis.latent_types import compute_type_shares
from fastirl.base.latent_types import LatentTypes
from fastirl.base.prediction import DISCOUNT_NAME
from fastirl.demonstrations import Demonstrations
from fastirl.inference.fit_state import FitState
from fastirl.report.summary import format_estimate
from fastirl.report.tables import Document, TextTable
from fastirl.utils.arrays import validate_integer
from fastirl.utils.exceptions import InputError

_METHOD_LABELS = frozendict(mle="likelihood", minmax="Min-Max")


@dataclass(frozen=True, repr=False, eq=False)
class SideBySide:
    """The result of `side_by_side`. It prints as text, and displays as a table in a notebook."""

    table: pd.DataFrame
    """One row per `fit` and `feature`: `estimate`, `se`, `lower` and `upper`."""
    document: Document

    def __repr__(self) -> str:
        return self.document.to_text()

    def markdown(self) -> str:
        """Render the table as Markdown.

        Returns
        -------
        str
            A pipe table and its notes.
        """
        return self.document.to_markdown()

    def latex(self) -> str:
        """Render the table as LaTeX.

        Returns
        -------
        str
            A `tabular` environment, which needs the booktabs package, and its notes.
        """
        return self.document.to_latex()

    def html(self) -> str:
        """Render the table as HTML.

        Returns
        -------
        str
            A fragment with the table and its notes.
        """
        return self.document.to_html()

    _repr_html_ = html


def side_by_side(
    fits: Mapping[str, FitState] | Iterable[FitState],
    *,
    held_out: Demonstrations | None = None,
    digits: int | None = None,
) -> SideBySide:
    """Tabulate the coefficients, standard errors and log-likelihoods of several fits.

    Parameters
    ----------
    fits : dict from heading to Fit, or list of Fit
        One column each.
    held_out : Demonstrations, optional
        Add each fit's log-likelihood on these, in nats per decision.
    digits : int, optional
        The number of decimals of the coefficients. By default 4, or more for small values.

    Returns
    -------
    SideBySide
    """
    named_fits = _validate_named_fits(fits)
    digits = None if digits is None else validate_integer(digits, "digits", minimum=0)
    frames = [
        pd.DataFrame({"fit": name, "feature": fit.theta.index, "estimate": fit.theta, "se": fit.se})
        .join(fit.conf_int())
        .reset_index(drop=True)
        for name, fit in named_fits
    ]
    columns = [_format_coefficient_cells(fit, digits) for _, fit in named_fits]
    rows = [
        [label, *(column.get(feature, ("", ""))[line] for column in columns)]
        for feature in dict.fromkeys(name for column in columns for name in column)
        for line, label in enumerate((feature, ""))
    ]
    footer_columns = [_format_fit_statistics(fit, held_out) for _, fit in named_fits]
    footer = [
        [statistic, *(column.get(statistic, "") for column in footer_columns)]
        for statistic in dict.fromkeys(name for column in footer_columns for name in column)
    ]
    text_table = TextTable(["", *(name for name, _ in named_fits)], rows + footer, len(footer))
    document = Document([text_table, "Standard errors are in parentheses."])
    return SideBySide(pd.concat(frames, ignore_index=True), document)


def _validate_named_fits(fits: object) -> list[tuple[str, FitState]]:
    """Return each fit with its heading: its key in a dict, or else its number."""
    if isinstance(fits, Mapping):
        items = [(str(name), fit) for name, fit in fits.items()]
    else:
        values = fits if isinstance(fits, Iterable) else [fits]
        items = [(f"({number})", fit) for number, fit in enumerate(values, 1)]
    named_fits = [(name, fit) for name, fit in items if isinstance(fit, FitState)]
    if not items or len(named_fits) < len(items):
        raise InputError("Give a list of fits, or a dict from each column's heading to its fit.")
    return named_fits


def _format_coefficient_cells(fit: FitState, digits: int | None) -> dict[str, tuple[str, str]]:
    """Return each coefficient's estimate and error cells. An undetermined one has no number."""
    identification, cells = fit.identification, {}
    for j, (name, value, error) in enumerate(zip(fit.names, fit.theta, fit.se, strict=True)):
        value_text, error_text = (
            format_estimate(number, error) if digits is None else f"{number:.{digits}f}"
            for number in (value, error)
        )
        if name in fit.estimate.problem.constraints.fixed:
            cells[name] = value_text, "(fixed)"
        elif fit.estimate.is_at_bound[j]:
            cells[name] = value_text, "(at a bound)"
        elif identification.divergent_directions[j].any():
            cells[name] = "unbounded", ""
        elif not identification.determined[j]:
            cells[name] = "not identified", ""
        else:
            cells[name] = value_text, f"({error_text})" if error < math.inf else "(no error)"
    return cells


def _format_fit_statistics(fit: FitState, held_out: Demonstrations | None) -> dict[str, str]:
    """Return the footer cells that apply to a fit, by row label."""
    data, discount, problem = fit.demonstrations, fit.model.tags.discount, fit.estimate.problem
    is_estimated = problem.estimates_discount and DISCOUNT_NAME not in problem.constraints.fixed
    has_criteria = problem.is_maximum_likelihood and not data.is_population
    shares = compute_type_shares(fit) if fit.model.get_capability(LatentTypes) else []
    cells = {
        "method": _METHOD_LABELS[fit.method],
        "discount": "" if discount is None else "estimated" if is_estimated else f"{discount:.6g}",
        "penalty": f"{problem.penalty:g}" if problem.penalty else "",
        "radius": f"{problem.radius:g}" if problem.radius else "",
        "type shares": ", ".join(f"{share:.3f}" for share in shares),
        "status": fit.status,
        "errors": fit.covariance_options.covariance_type,
        f"{data.episode_noun}s": f"{data.sample_size[0]:,.10g}",
        "decisions": f"{data.sample_size[1]:,.10g}",
        "log-likelihood": f"{fit.log_likelihood:.3f}",
        "AIC": f"{fit.aic:.3f}" if has_criteria else "",
        "BIC": f"{fit.bic:.3f}" if has_criteria else "",
        "held out, per decision": "" if held_out is None else f"{fit.score(held_out):.4f}",
    }
    return {label: text for label, text in cells.items() if text}
