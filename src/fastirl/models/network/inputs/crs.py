"""Coordinate reference systems, and the optional libraries that geographic input needs."""

import math
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import numpy as np

from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError


@dataclass(frozen=True)
class CoordinateSystem:
    """The coordinate reference system (CRS) of a network's coordinates."""

    definition: str | None
    """The value of `crs` that is saved; None if it is unknown."""
    degrees_per_unit: float | None = None
    """None unless the coordinates are longitude and latitude."""
    meters_per_unit: float | None = None
    """None unless the system is a map projection."""

    @property
    def is_geographic(self) -> bool:
        return self.degrees_per_unit is not None

    def transform_to_wgs84(self, points: Floats) -> Floats:
        """Return (longitude, latitude) rows, or `points` itself if there is no georeference."""
        if self in (UNKNOWN_CRS, PLANAR_CRS, WGS84):
            return points
        pyproj = import_geo_module("pyproj", "Converting coordinates to WGS 84")
        source = pyproj.CRS(self.definition)
        if source.is_engineering:
            return points
        try:
            transformer = pyproj.Transformer.from_crs(source, WGS84.definition, always_xy=True)
            return np.column_stack(transformer.transform(*points.T, errcheck=True))
        except pyproj.exceptions.ProjError as error:
            raise InputError(
                f"The coordinates cannot be converted from {source.name!r} to WGS 84 ({error}). "
                'Correct `crs`, or pass crs="planar" to write them unchanged.'
            ) from None


UNKNOWN_CRS = CoordinateSystem(None)
PLANAR_CRS = CoordinateSystem("planar")
WGS84 = CoordinateSystem("EPSG:4326", 1.0)


def parse_crs(crs: object) -> CoordinateSystem:
    """Return the system for None, "planar", or any input of `pyproj.CRS`."""
    if crs is None:
        return UNKNOWN_CRS
    # These are the remedies in messages, so they must work without pyproj.
    for system in (PLANAR_CRS, WGS84):
        if isinstance(crs, str) and crs.casefold() == str(system.definition).casefold():
            return system
    pyproj = import_geo_module("pyproj", 'A `crs` other than "EPSG:4326" or "planar"')
    try:
        parsed = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        parsed = None
    if parsed is None or not (parsed.is_geographic or parsed.is_projected or parsed.is_engineering):
        raise InputError(
            f"`crs` is {str(crs)[:80]!r}, which is not a horizontal coordinate reference system. "
            'Pass a code such as crs="EPSG:4326", or crs="planar" for plane coordinates.'
        )
    unit_size = parsed.axis_info[0].unit_conversion_factor  # in radians or meters
    return CoordinateSystem(
        parsed.to_wkt(),
        degrees_per_unit=math.degrees(unit_size) if parsed.is_geographic else None,
        meters_per_unit=unit_size if parsed.is_projected else None,
    )


def is_plausibly_geographic(points: Floats) -> bool:
    """Return whether all (x, y) rows are valid longitudes and latitudes, not all integers."""
    return bool(((points >= (-180, -90)) & (points <= (360, 90))).all() and (points % 1).any())


def import_geo_module(name: str, purpose: str) -> ModuleType:
    """Import a module of the `geo` extra, naming `purpose` in the error if it is missing."""
    try:
        return import_module(name)
    except ImportError:
        raise ImportError(f"{purpose} needs {name}: pip install 'fastirl[geo]'.") from None
