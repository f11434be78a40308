"""The preconditioned conjugate gradient method for A x = b.

With residual r = b - A x, preconditioned residual z = M^-1 r and search direction p, one iteration
is alpha = r'z / p'Ap, x += alpha p, r -= alpha A p, p = z + (new r'z / old r'z) p.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fastirl.utils.arrays import Floats

type LinearMap = Callable[[Floats], Floats]


def iter_conjugate_gradient(
    matvec: LinearMap, right_hand_side: Floats, precondition: LinearMap
) -> Iterator[tuple[Floats, float]]:
    """Yield each iterate x, (d,), with r' M^-1 r, starting from x = 0.

    The iteration stops at a direction of non-positive curvature. The caller tests convergence.

    Parameters
    ----------
    matvec : callable
        Multiplies a (d,) vector by A.
    right_hand_side : (d,) array
    precondition : callable
        Multiplies a (d,) vector by M^-1.

    Examples
    --------
    >>> steps = iter_conjugate_gradient(lambda x: [2.0, 4.0] * x, np.array([2.0, 2.0]), lambda x: x)
    >>> next(solution for solution, squared_norm in steps if squared_norm < 1e-20)
    array([1. , 0.5])
    """
    solution, residual = np.zeros(len(right_hand_side)), right_hand_side
    direction = precondition(residual)
    squared_norm = float(residual @ direction)
    while True:
        yield solution, squared_norm
        product = matvec(direction)
        if not (curvature := direction @ product) > 0:
            return
        step_size = squared_norm / curvature
        solution, residual = solution + step_size * direction, residual - step_size * product
        preconditioned, previous_norm = precondition(residual), squared_norm
        squared_norm = float(residual @ preconditioned)
        direction = preconditioned + squared_norm / previous_norm * direction
