"""Example data sets. Each function returns a model and its demonstrations.

The files, their credits and their licenses are in `folder(name)`. Only `town` is generated.
"""

from fastirl.datasets._bus import TABLE_IX, Published, bus
from fastirl.datasets._careers import careers
from fastirl.datasets._files import folder
from fastirl.datasets._mice import mice
from fastirl.datasets._sepsis import sepsis
from fastirl.datasets._town import TOWN_THETA, town, town_tables

__all__ = [
    "TABLE_IX",
    "TOWN_THETA",
    "Published",
    "bus",
    "careers",
    "folder",
    "mice",
    "sepsis",
    "town",
    "town_tables",
]
