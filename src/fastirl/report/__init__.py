"""Rendering of plain data as text, tables, HTML, plots and CSV."""
