"""Keane and Wolpin's (1997) career decisions of young men."""

import numpy as np

from fastirl.datasets._files import build_demonstrations, folder, read_integer_columns
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.model import Tabular
from fastirl.utils.arrays import Array

_ACTION_NAMES = ("school", "home", "white", "blue", "military")
_MIN_SCHOOLING, _MAX_SCHOOLING = 7, 20


def careers(horizon: int = 50, discount: float = 0.95) -> tuple[Tabular, Demonstrations]:
    """Return a small logit model of careers from age 16, and 1,373 censored records.

    The state is years of schooling and last year's choice. The features are a constant for each
    choice but home; `stay`, for repeating last year's; `college`, for school beyond 12 years; and
    `wc_educ`, white-collar work times the years beyond 12. This is not the paper's own model,
    which has wages and latent types.

    Parameters
    ----------
    horizon : int
        In years.
    discount : float
        Per year.

    Returns
    -------
    model : Tabular
        70 states and 5 actions.
    demonstrations : Demonstrations
        One episode per person.
    """
    years = range(_MIN_SCHOOLING, _MAX_SCHOOLING + 1)
    codes = range(len(_ACTION_NAMES))
    schooling, previous, choice = (
        grid.reshape(-1, len(codes)) for grid in np.meshgrid(years, codes, codes, indexing="ij")
    )
    is_action = {name: choice == code for code, name in enumerate(_ACTION_NAMES)}
    next_schooling = schooling + is_action["school"]
    successors = np.where(
        next_schooling > _MAX_SCHOOLING, -1, _encode_state(next_schooling, choice)
    )
    features = {name: is_action[name] for name in _ACTION_NAMES if name != "home"} | {
        "stay": choice == previous,
        "college": is_action["school"] & (schooling >= 12),
        "wc_educ": is_action["white"] * (schooling - 12),
    }
    model = Tabular(
        successors,
        features,
        horizon=horizon,
        discount=discount,
        states=[f"{year} years, after {name}" for year in years for name in _ACTION_NAMES],
        actions=_ACTION_NAMES,
    )
    person_ids, actions, previous_actions, schooling_years = read_integer_columns(
        folder("careers") / "person_years.csv", (0, 3, 4, 5)
    )
    return model, build_demonstrations(
        model, person_ids, _encode_state(schooling_years, previous_actions), actions
    )


def _encode_state(schooling: Array, previous: Array) -> Array:
    return (schooling - _MIN_SCHOOLING) * len(_ACTION_NAMES) + previous
