"""Formulas over named columns, with a basis that keeps their meaning on other rows."""
