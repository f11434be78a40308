"""Tables and documents as text, Markdown, LaTeX or HTML, with every cell escaped."""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from fastirl.report.summary import (
    COEFFICIENT_HEADER,
    COMBINATIONS_HEADING,
    FitSummary,
    align_columns,
    format_coefficient_cells,
    wrap_paragraph,
)
from fastirl.utils.formatting import sanitize_line

# Underscores within a word and punctuation within a number need no escaping.
_MARKDOWN_SPECIAL_PATTERN = re.compile(
    r"[\\`*\[\]|$~#!{}^@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
)
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        # After a row terminator, LaTeX would parse these as its optional arguments.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-(?=\d[\d.,]*(e[-+]\d+)?$)")


@dataclass(frozen=True)
class TextTable:
    """A header and rows of text. The first column is left-aligned, the rest right-aligned.

    A row that is shorter than the header ends in a remark that spans the remaining columns. The
    last `footer_row_count` rows are separated from the others.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer_row_count: int = 0

    def to_text(self) -> str:
        lines = [line.rstrip() for line in align_columns(self._sanitized_rows)]
        if self.footer_row_count:
            lines.insert(-self.footer_row_count, "")
        return "\n".join(lines)

    def to_markdown(self) -> str:
        header, *rows = (
            [_escape_markdown(cell) for cell in self._pad_row(row)] for row in self._sanitized_rows
        )
        rule = [":--", *["--:"] * (len(header) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))

    def to_latex(self) -> str:
        """Return a `tabular`, which needs the booktabs package."""
        header, *rows = (
            " & ".join(map(_escape_latex, self._pad_row(row))) + r" \\"
            for row in self._sanitized_rows
        )
        if self.footer_row_count:
            rows.insert(-self.footer_row_count, r"\midrule")
        opening = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        lines = opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"
        return "\n".join(lines)

    def to_html(self) -> str:
        header, *rows = self._sanitized_rows
        body = "".join(self._format_html_row(row, "td") for row in rows)
        head = self._format_html_row(header, "th")
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"

    @property
    def _sanitized_rows(self) -> list[list[str]]:
        return [[sanitize_line(cell) for cell in row] for row in (self.header, *self.rows)]

    def _pad_row(self, row: list[str]) -> list[str]:
        return row + [""] * (len(self.header) - len(row))

    def _format_html_row(self, row: list[str], tag: str) -> str:
        spans = [1] * (len(row) - 1) + [len(self.header) - len(row) + 1]
        cells = (
            f'<{tag} style="text-align: {"left" if column == 0 or span > 1 else "right"}"'
            + (f' colspan="{span}">' if span > 1 else ">")
            + f"{html.escape(cell)}</{tag}>"
            for column, (cell, span) in enumerate(zip(row, spans, strict=True))
        )
        return f"<tr>{''.join(cells)}</tr>"


@dataclass(frozen=True)
class Document:
    """Paragraphs and tables, in order."""

    blocks: Sequence[str | TextTable]

    def to_text(self) -> str:
        return "\n\n".join(
            wrap_paragraph(block) if isinstance(block, str) else block.to_text()
            for block in self.blocks
        )

    def to_markdown(self) -> str:
        return "\n\n".join(
            _escape_markdown(sanitize_line(block))
            if isinstance(block, str)
            else block.to_markdown()
            for block in self.blocks
        )

    def to_latex(self) -> str:
        return "\n\n".join(
            _escape_latex(sanitize_line(block)) if isinstance(block, str) else block.to_latex()
            for block in self.blocks
        )

    def to_html(self) -> str:
        elements = (
            f"<p>{html.escape(sanitize_line(block))}</p>"
            if isinstance(block, str)
            else block.to_html()
            for block in self.blocks
        )
        # These classes stop MathJax in a notebook from parsing dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(elements)}</div>'


class PrintableResult(ABC):
    """A result that renders its document as text when printed, and as HTML in a notebook."""

    @property
    @abstractmethod
    def _document(self) -> Document: ...

    def summary(self) -> str:
        """Format the main results.

        Returns
        -------
        str
        """
        return self._document.to_text()

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self._document.to_html()


def format_summary_html(summary: FitSummary) -> str:
    """Return a fit's summary as an HTML fragment."""
    rows = [format_coefficient_cells(row) for row in summary.coefficients]
    if summary.combinations:
        rows += [
            [COMBINATIONS_HEADING],
            *map(format_coefficient_cells, summary.combinations),
        ]
    notes = [
        note if isinstance(note, str) else TextTable(note.header, note.rows)
        for note in summary.notes
    ]
    return Document([*summary.heading, TextTable(COEFFICIENT_HEADER, rows), *notes]).to_html()


def _escape_markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", text), quote=False)


def _escape_latex(text: str) -> str:
    if _NEGATIVE_NUMBER_PATTERN.match(text):
        return "$-$" + text[1:]
    return re.sub(r"-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))
