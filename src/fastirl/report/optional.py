"""The check for the `plot` extra."""

from importlib import import_module


def check_plotting_installed() -> None:
    """Raise an `ImportError` that names the extra if Matplotlib is missing."""
    import_module("fastirl.report.plots")
