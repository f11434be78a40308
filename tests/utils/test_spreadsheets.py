"""Escaping of cells that a spreadsheet would evaluate as formulas."""

from hypothesis import given
from hypothesis import strategies as st

from fastirl.utils.spreadsheets import escape_formula, unescape_formula


@given(st.text("'\" ;\r\n\t=-+@1a.", max_size=8))
def test_unescape_formula_inverts_escape_formula(text):
    assert unescape_formula(escape_formula(text)) == text
