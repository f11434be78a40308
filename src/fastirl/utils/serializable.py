"""The interface of models and demonstrations that `Fit.save` can store.

Saved files outlive releases, so a definition holds the user's input, never internal arrays.
Loading goes through the constructor, whose checks are the kernels' only bounds checks.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from fastirl.utils.exceptions import InputError


class Serializable(ABC):
    """An object that can be rebuilt from plain data."""

    @abstractmethod
    def definition(self) -> dict[str, Any]:
        """Return the data from which `from_definition` rebuilds this object.

        Returns
        -------
        dict
            The arguments of the constructor, in the user's units, and any derived state.
            Functions are not saved: `fastirl.load` takes each under its key.
        """

    @classmethod
    def from_definition(cls, definition: dict[str, Any]) -> Self:
        """Validate a definition and build the object; by default, with the constructor.

        Parameters
        ----------
        definition : dict
            The result of `definition`.

        Returns
        -------
        Self
        """
        return cls(**definition)


def check_tables_inline(definition: Mapping[str, object], *keys: str) -> None:
    """Reject a path given for a table, since loading one file must not open another."""
    for key in keys:
        if isinstance(definition.get(key), str | os.PathLike):
            raise InputError(f"{key} names a file, where a table is expected.")
