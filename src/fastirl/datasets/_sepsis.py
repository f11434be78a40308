"""The clinicians of ICU-Sepsis (Choudhary, Gupta and Thomas, 2024)."""

import numpy as np
from scipy import sparse

from fastirl.datasets._files import folder
from fastirl.demonstrations import Demonstrations
from fastirl.models.tabular.model import Tabular

_DEATH_STATE, _SURVIVAL_STATE, _ABSORBING_STATE = 713, 714, 715


def sepsis(*, admissible: bool = False) -> tuple[Tabular, Demonstrations]:
    """Return a model of sepsis care, and the clinicians' policy as population data.

    There are no patients' records; the policy itself is the demonstrations' `expert`. The features
    are `survival`, a constant per `step`, the severity score `sofa`, the levels 0 to 4 of `fluid`
    and `vasopressor`, whether any of each was given, and each level times `sofa`, which is in
    standard deviations over the states. It is a benchmark, and not clinical guidance.

    Parameters
    ----------
    admissible : bool
        Allow only the actions whose transitions could be estimated, and renormalize the policy.

    Returns
    -------
    model : Tabular
        716 states and 25 actions.
    demonstrations : Demonstrations
        As from `Demonstrations.from_policy`.
    """
    with np.load(folder("sepsis") / "tables.npz") as tables:
        start, policy, sofa = tables["start"], tables["clinician_policy"], tables["sofa"]
        allowed = tables["admissible"] if admissible else np.ones(policy.shape, bool)
    policy = policy * allowed
    policy[:_DEATH_STATE] /= policy[:_DEATH_STATE].sum(axis=1, keepdims=True)
    sofa = (sofa - sofa[:_DEATH_STATE].mean()) / sofa[:_DEATH_STATE].std()
    fluid, vasopressor = np.divmod(np.indices(policy.shape)[1], 5)
    features = {
        "survival": np.arange(len(start)) == _SURVIVAL_STATE,
        "step": np.ones(len(start)),
        "sofa": sofa,
        "any_fluid": fluid > 0,
        "fluid": fluid,
        "fluid_sofa": fluid * sofa[:, None],
        "any_vasopressor": vasopressor > 0,
        "vasopressor": vasopressor,
        "vasopressor_sofa": vasopressor * sofa[:, None],
    }
    model = Tabular(
        sparse.load_npz(folder("sepsis") / "transitions.npz"),
        features,
        terminal=[_DEATH_STATE, _SURVIVAL_STATE, _ABSORBING_STATE],
        allowed=allowed,
        start=start,
        on_arrival=["survival"],
    )
    return model, Demonstrations.from_policy(model, policy)
