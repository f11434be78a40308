"""The estimators that `method` selects. Each minimizes a total over episodes, in nats.

    "mle"      -sum of log policy(action | state) over the observed decisions
    "minmax"   sum of (soft optimal value of the start - observed return) / temperature

docs/methods.md compares them, and gives their references.
"""

from dataclasses import dataclass

from fastirl.base.loss import Method


@dataclass(frozen=True)
class Estimator:
    """The properties of an estimator that do not depend on the model."""

    method: Method
    is_likelihood: bool
    """If so, the loss is bounded below and is constant along null directions."""


ESTIMATORS: frozendict[Method, Estimator] = frozendict(
    {
        "mle": Estimator("mle", is_likelihood=True),
        "minmax": Estimator("minmax", is_likelihood=False),
    }
)
