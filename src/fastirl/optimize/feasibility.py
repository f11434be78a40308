"""A cutting-plane search for a start with a finite objective value.

The domain of the loss is convex. At an infeasible z_k the loss returns a cut that every feasible
point satisfies, and the next trial is the minimum-norm point that satisfies all cuts so far:

    minimize |z|   subject to   violation_k + normal_k . (z - z_k) <= -margin
"""

import numpy as np

from fastirl.base.loss import FeasibilityCut
from fastirl.optimize.inequalities import solve_least_distance
from fastirl.optimize.objective import Iterate, Objective
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError

MAX_CUTS = 200
# In nats per step. The largest margin that the cuts allow is used.
_MARGINS = 10.0 ** -np.arange(7)
_REMEDY = (
    "Add a constant feature or, if the model has these parameters, set `horizon` or set "
    "`discount` below 1."
)


def find_feasible_start(objective: Objective, start: Floats) -> Iterate:
    """Evaluate the objective at `start` or, if it is infinite there, at a feasible point.

    Parameters
    ----------
    objective : Objective
    start : (n,) array
        In z. It is projected onto the norm constraint or the bounds.

    Returns
    -------
    Iterate
        Has a finite value and satisfies the constraints.

    Raises
    ------
    InputError
        If there is no such point.
    """
    coordinates, radius, z = objective.coordinates, objective.radius, start
    # z = scaling @ x, where |x| is |theta| / radius or else the effect of z on one decision.
    if radius is None:
        scaling = np.sqrt(objective.decision_count)
    else:
        scaling = radius * np.linalg.inv(np.linalg.qr(objective.to_theta, mode="r"))
        z = z / max(1.0, np.linalg.norm(objective.to_theta @ z) / radius)
    normals, offsets, bound_normals, bound_limits = [], [], [], []
    if (bounds := objective.bounds) is not None:
        z, bound_normals, bound_limits = bounds.project(z), bounds.normals * scaling, bounds.limits
    for _ in range(MAX_CUTS):
        iterate = objective.evaluate(z)
        if iterate.value < np.inf:
            return iterate
        cut = coordinates.loss.find_feasibility_cut(coordinates.whitening @ z)
        normal = cut.normal @ coordinates.whitening
        normals.append(np.dot(normal, scaling))
        offsets.append(cut.violation - normal @ z)
        for margin in _MARGINS:
            limits = np.append(-np.array(offsets) - margin, bound_limits)
            x = solve_least_distance(np.vstack([*normals, *bound_normals]), limits)
            if x is not None and (radius is None or x @ x <= 1):
                z = np.dot(scaling, x)
                break
        else:
            raise InputError(_format_infeasibility(cut, objective))
    raise InputError(f"No theta with a finite value was found in {MAX_CUTS} trials. {_REMEDY}")


def _format_infeasibility(cut: FeasibilityCut, objective: Objective) -> str:
    constraint = "" if objective.bounds is None else " within `bounds`"
    if objective.radius is not None:
        constraint = f" within `radius`={objective.radius:g}"
    cause = cut.message or (
        f"a cycle through {cut.location} always has non-negative mean reward plus entropy. "
        + _REMEDY
    )
    return f"No theta{constraint} gives a finite value: {cause}"
