"""A JSON file with the best iterate of a fit, from which an interrupted fit resumes."""

import json
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastirl.optimize.objective import Iterate
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.files import open_atomic, validate_path

FORMAT = "fastirl checkpoint 1"
MAX_FILE_BYTES = 1 << 26


class _SavedState(NamedTuple):
    stage: int
    theta: Floats
    value: float


class Checkpoint:
    """A checkpoint file.

    The model and the data are verified by the objective value at the saved theta. That needs no
    hash of the data, and covers user-defined functions. A fit with mesh refinement has one stage
    per mesh, and repeats the stages before the saved one.

    Parameters
    ----------
    path : path
        Read if it exists, and otherwise created.
    settings : mapping
        JSON values that identify the problem, including "features", the names of the coefficients.

    Raises
    ------
    InputError
        If the file is not a checkpoint, or has other settings. It is left unchanged.
    """

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, object]) -> None:
        self.path, self._settings = validate_path(path), settings
        self._stage, self._best_value = 0, math.inf
        self._saved = self._read_state() if self.path.exists() else None
        if self._saved is None:
            self._write_fields({})  # an unwritable path fails before the fit starts

    def start_stage(self) -> Floats | None:
        """Start the next stage. Return the saved (d,) theta if it belongs to that stage."""
        self._stage, self._best_value = self._stage + 1, math.inf
        saved = self._saved
        return saved.theta if saved and saved.stage == self._stage else None

    def verify_iterate(self, iterate: Iterate) -> None:
        """Raise `InputError` unless `iterate`, taken at the saved theta, has the saved value."""
        assert self._saved is not None
        expected, actual = self._saved.value, iterate.value
        self._best_value = actual
        if not math.isclose(actual, expected, rel_tol=1e-10, abs_tol=100 * iterate.rounding_error):
            raise self._build_mismatch_error(
                f"its loss was {expected:.12g}, but this model and these demonstrations give "
                f"{actual:.12g} at the saved theta"
            )

    def save_iterate(self, iterate: Iterate) -> None:
        """Write `iterate`, unless the file holds a lower value or a later stage."""
        if iterate.value > self._best_value or (self._saved and self._stage < self._saved.stage):
            return
        self._best_value = iterate.value
        state = {"stage": self._stage, "theta": iterate.theta.tolist(), "value": iterate.value}
        self._write_fields({**self._settings, **state})

    def _write_fields(self, fields: Mapping[str, object]) -> None:
        with open_atomic(self.path) as file:
            file.write(json.dumps({"format": FORMAT, **fields}).encode())

    def _read_state(self) -> _SavedState | None:
        try:
            is_small_file = self.path.is_file() and self.path.stat().st_size < MAX_FILE_BYTES
            fields = json.loads(self.path.read_bytes() if is_small_file else b"")
            if fields == {"format": FORMAT}:
                return None
            theta = np.array(fields["theta"], float).reshape(len(fields["features"]))
            state = _SavedState(int(fields["stage"]), theta, float(fields["value"]))
            if fields["format"] != FORMAT or not np.isfinite(theta).all():
                raise ValueError
        except ValueError, KeyError, TypeError, OverflowError, RecursionError:
            raise InputError(
                f"{self.path} exists and is not a checkpoint that this release can read. It was "
                "not modified. Pass another path as `checkpoint`, or delete the file."
            ) from None
        for name, expected in self._settings.items():
            if (actual := fields.get(name)) != expected:
                cause = f"it has {name} {actual!r:.200}, not {expected!r:.200}"
                raise self._build_mismatch_error(cause)
        return state

    def _build_mismatch_error(self, cause: str) -> InputError:
        return InputError(
            f"The checkpoint {self.path} belongs to another problem: {cause}. Pass another path "
            "as `checkpoint`, or delete the file to start a new fit."
        )
