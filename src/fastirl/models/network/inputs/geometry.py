"""The polyline of each link, and the turn features derived from its headings."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastirl.models.network.inputs.crs import (
    UNKNOWN_CRS,
    WGS84,
    CoordinateSystem,
    is_plausibly_geographic,
)
from fastirl.utils.arrays import Array, Bools, Floats, Ints, compute_offsets, validate_numeric
from fastirl.utils.exceptions import InputError

TURN_FEATURES = ("left_turn", "right_turn", "turn_angle")
# In radians. Within 8 degrees of the equator, no angle depends on the CRS by more than this.
_ANGLE_TOLERANCE = 0.01
# Not even a pedestrian grid has shorter links, whereas 0.1 degrees of latitude is 11 km.
_MIN_MEDIAN_LINK_METERS = 0.1


class TurnThresholds(NamedTuple):
    """The angles, in degrees, above which a change of heading is a turn, and a U-turn."""

    turn: float = 30.0
    u_turn: float = 177.6

    @classmethod
    def from_argument(cls, value: object) -> Self:
        """Validate the argument `turn_thresholds`."""
        angles = validate_numeric(value, "turn_thresholds")
        if angles.shape != (2,) or not (0 <= angles[0] < angles[1] <= 180 and angles[1] > 45):
            raise InputError(
                f"turn_thresholds is {value!r}. Give two increasing angles in degrees, such as "
                "(30, 177.6): above the first is a turn, and above the second, which must be from "
                "45 to 180, a U-turn."
            )
        return cls(*map(float, angles))

    def to_radians(self) -> tuple[float, float]:
        """Return both angles in radians. The default U-turn angle is 3.1 radians, rounded."""
        return np.radians(self.turn), 3.1 if self.u_turn == 177.6 else np.radians(self.u_turn)


@dataclass(frozen=True)
class LinkGeometry:
    """Link i runs through `points[offsets[i]:offsets[i + 1]]`, which are in `crs`."""

    points: Floats
    offsets: Ints
    crs: CoordinateSystem

    @classmethod
    def from_vertices(
        cls, link_indices: Ints, points: Floats, crs: CoordinateSystem
    ) -> LinkGeometry:
        """Group `points` by link index. Every link has at least two, in order of travel."""
        return cls(
            points[np.argsort(link_indices, kind="stable")],
            compute_offsets(np.bincount(link_indices)),
            crs,
        )

    @cached_property
    def headings(self) -> tuple[Floats, Floats]:
        """Each link's start and end heading in radians, (link_count,); NaN for zero length."""
        steps = np.diff(self.points, axis=0)
        if scale := self.crs.degrees_per_unit:
            steps *= scale
            steps[:, 0] = (steps[:, 0] + 180) % 360 - 180
            steps[:, 0] *= np.cos(np.radians(scale * self.points[1:, 1]))
        is_segment = np.append(steps.any(axis=1), False)
        is_segment[self.offsets[1:] - 1] = False
        segment_indices = np.flatnonzero(is_segment)
        angles = np.append(np.arctan2(steps[segment_indices, 1], steps[segment_indices, 0]), np.nan)
        first = np.searchsorted(segment_indices, self.offsets[:-1])
        stop = np.searchsorted(segment_indices, self.offsets[1:])
        has_length = first < stop
        return angles[np.where(has_length, first, -1)], angles[np.where(has_length, stop - 1, -1)]

    def compute_turn_angles(self, from_links: Array, to_links: Array) -> Floats:
        """Return the angle of each turn in radians, positive to the left; 0 if undefined."""
        start_headings, end_headings = self.headings
        return np.nan_to_num(
            (start_headings[to_links] - end_headings[from_links] + np.pi) % (2 * np.pi) - np.pi
        )

    def compute_turn_feature(
        self,
        name: str,
        from_links: Ints,
        to_links: Ints,
        is_return: Bools,
        thresholds: TurnThresholds,
    ) -> Floats:
        """Return feature `name` of each turn, (turn_count,).

        Raises `InputError` if the feature depends on whether the coordinates are degrees, and `crs`
        either is unknown or contradicts them.
        """
        angles = self.compute_turn_angles(from_links, to_links)
        values = compute_angle_feature(name, is_return, angles, thresholds)
        if (conflict := self._format_crs_conflict()) is None:
            return values
        angles = replace(self, crs=WGS84).compute_turn_angles(from_links, to_links)
        differences = np.abs(values - compute_angle_feature(name, is_return, angles, thresholds))
        if count := np.count_nonzero(differences > _ANGLE_TOLERANCE):
            raise InputError(
                f"The coordinates, such as {tuple(self.points[0].tolist())}, {conflict}, and "
                f"{name} depends on that for {count:,} of {len(values):,} turns. Pass "
                'crs="EPSG:4326" if x is longitude and y is latitude, or crs="planar".'
            )
        return values

    def to_lines(self) -> list[Floats]:
        """Return each link's vertices, as a (vertex_count, 2) array."""
        return np.split(self.points, self.offsets[1:-1])

    def _format_crs_conflict(self) -> str | None:
        """Return why the coordinates may be degrees although `crs` is not geographic, or None."""
        if not is_plausibly_geographic(self.points):
            return None
        if self.crs == UNKNOWN_CRS:
            return "may be degrees or planar"
        if self.crs.meters_per_unit is None:
            return None
        spans = self.points[self.offsets[1:] - 1] - self.points[self.offsets[:-1]]
        lengths = np.linalg.norm(spans[spans.any(axis=1)], axis=1) * self.crs.meters_per_unit
        if not len(lengths) or (median := np.median(lengths)) >= _MIN_MEDIAN_LINK_METERS:
            return None
        return f"look like degrees (in the projected `crs`, the median link is {median:.2g} m long)"


def compute_angle_feature(
    name: str, is_return: Bools, angles: Floats, thresholds: TurnThresholds
) -> Floats:
    """Return feature `name` from `angles`; `is_return` marks turns back to the previous node."""
    turn_angle, u_turn_angle = thresholds.to_radians()
    # Two links may join the same pair of nodes; only one that reverses the heading is a U-turn.
    is_u_turn = (np.abs(angles) > u_turn_angle) | (
        is_return & ((np.abs(angles) > 0.75 * np.pi) | (angles == 0))
    )
    if name == "turn_angle":
        return np.where(is_u_turn, np.pi, np.abs(angles))
    if name == "u_turn":
        return is_u_turn.astype(float)
    signed_angles = angles if name == "left_turn" else -angles
    return ((signed_angles > turn_angle) & ~is_u_turn).astype(float)
