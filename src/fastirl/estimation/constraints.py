"""The options `fixed` and `bounds`, and the restrictions of a hypothesis test."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import pandas as pd

from fastirl.base.prediction import DISCOUNT_NAME
from fastirl.losses.restricted import Substitution
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels


@dataclass(frozen=True)
class Constraints:
    """Constraints by coefficient name. Those on a name that a problem lacks do not apply to it."""

    fixed: Mapping[str, float] = frozendict()
    bounds: Mapping[str, tuple[float, float]] = frozendict()
    """The lower and upper bounds, either of which may be infinite."""
    equations: tuple[Floats, Floats] | None = None
    """R, (k, d), and r, (k,), of further restrictions R @ theta = r."""

    @classmethod
    def from_options(cls, fixed: object, bounds: object, names: tuple[str, ...]) -> Self:
        """Validate the user's `fixed` and `bounds` for the coefficients `names`."""
        values = {
            name: _validate_value(value, name)
            for name, value in _iter_entries(fixed, "fixed", "-1", names)
        }
        ranges = {
            name: _validate_range(pair, name)
            for name, pair in _iter_entries(bounds, "bounds", "(0, None)", names)
        }
        for name in values.keys() & ranges.keys():
            raise InputError(f"{name!r} is in both `fixed` and `bounds`. Remove it from one.")
        return cls(frozendict(values), frozendict(ranges))

    def get_limits(self, names: tuple[str, ...]) -> Floats:
        """Return the lower and upper bound of each coefficient, (d, 2)."""
        return np.array([self.bounds.get(name, (-np.inf, np.inf)) for name in names]).reshape(-1, 2)

    def build_substitution(self, names: tuple[str, ...]) -> Substitution | None:
        """Return the solution of `fixed` and `equations`; None if there are none."""
        indices = [j for j, name in enumerate(names) if name in self.fixed] if self.fixed else []
        if not indices and self.equations is None:
            return None
        rows = 1.0 * np.equal.outer(indices, np.arange(len(names)))
        values = np.array([self.fixed[names[j]] for j in indices])
        if self.equations is not None:
            rows, values = (
                np.vstack([rows, self.equations[0]]),
                np.append(values, self.equations[1]),
            )
        return Substitution.from_equations(rows, values)


def _iter_entries(
    option: object, option_name: str, example: str, names: tuple[str, ...]
) -> Iterator[tuple[str, object]]:
    """Yield the items of a dict whose keys are coefficient names."""
    if option is None:
        return
    if not isinstance(option, Mapping | pd.Series):
        raise InputError(
            f"{option_name} is a {type(option).__name__}. Give a dict by coefficient name, such as "
            f"{{{str(names[0])!r}: {example}}}."
        )
    known_names = set(names)
    for key, value in option.items():
        if (name := str(key)) not in known_names:
            hint = Labels(names).format_suggestion(name) or " See the model's `names`."
            if name == DISCOUNT_NAME:
                hint = " Pass estimate_discount=True, or set the model's own `discount`."
            raise InputError(f"{option_name} names {name!r}, which is not a coefficient.{hint}")
        yield name, value


def _validate_value(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not np.isfinite(float(value)):
        raise InputError(f"fixed[{name!r}] is {value!r}. Give a finite number.")
    return float(value)


def _validate_range(pair: object, name: str) -> tuple[float, float]:
    entries = list(pair) if isinstance(pair, tuple | list | np.ndarray) else []
    limits = [
        infinity if entry is None else float(entry) if isinstance(entry, Real) else np.nan
        for entry, infinity in zip(entries, (-np.inf, np.inf), strict=False)
    ]
    if len(entries) != 2 or np.isnan(limits).any():
        raise InputError(
            f"bounds[{name!r}] is {pair!r}. Give (lower, upper) as numbers, with None for no bound."
        )
    lower, upper = limits
    if lower >= upper:
        remedy = "Swap them." if lower > upper else "To hold it at one value, use `fixed`."
        raise InputError(
            f"The lower bound of {name!r}, {lower:g}, is not below its upper bound, {upper:g}. "
            + remedy
        )
    return lower, upper
