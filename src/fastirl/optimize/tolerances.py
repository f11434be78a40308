"""The thresholds that decide when the minimizer stops and which directions have no curvature."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerances:
    """Stopping thresholds.

    Objective values are in nats. Curvatures are relative to the reference information. Quantities
    "per decision" are multiplied by the loss's decision count, so no threshold depends on the
    units of the features or on the scale of the weights.
    """

    max_iterations: int = 200
    max_undamped_iterations: int = 60
    """An undamped run from a new start is abandoned after this many iterations."""
    max_stalled_iterations: int = 3
    """More consecutive iterations than this with a negligible decrease end a run."""
    dense_decrement: float = 1e-10
    """Squared Newton decrement of a converged dense step, per decision up to 10,000."""
    matrix_free_decrement: float = 1e-7
    """Squared Newton decrement of a converged matrix-free step."""
    matrix_free_step: float = 1e-3
    """Largest entry of a converged matrix-free step, in nats of reward."""
    matrix_free_residual: float = 1e-12
    """Squared preconditioned residual below which a linear solve counts as exact."""
    negligible_decrease: float = 1e-11
    """Per decision, up to `max_negligible_decrease`."""
    max_negligible_decrease: float = 1e-6
    equal_value: float = 1e-9
    """Per decision: two optima whose values differ by less are equally good."""
    sufficient_decrease: float = 1e-4
    """The constant of the Armijo condition."""
    min_step_size: float = 1e-15
    min_damping: float = 1e-10
    rounding_curvature: float = 1e-11
    """A curvature below this is rounding error."""
    zero_curvature: float = 1e-6
    """A curvature below this counts as zero once the objective has stopped decreasing."""
    singular_information: float = 1e-8
    """An eigenvalue of a normalized information matrix below this counts as zero."""


TOLERANCES = Tolerances()
