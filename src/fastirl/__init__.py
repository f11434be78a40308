"""Recover the reward behind observed decisions, in milliseconds, with honest error bars."""

# The imports are lazy so that `fastirl --help` does not load NumPy.
lazy import fastirl.datasets as datasets  # noqa: F401
lazy import fastirl.experiments as experiments  # noqa: F401
lazy import fastirl.neural as neural  # noqa: F401
lazy import fastirl.theory as theory  # noqa: F401
lazy from fastirl.analysis.coefficient_table import side_by_side
lazy from fastirl.analysis.comparison import compare, identify
lazy from fastirl.analysis.cross_validation import hold_out
lazy from fastirl.analysis.sample_size import plan
lazy from fastirl.analysis.scenario import run_scenario
lazy from fastirl.analysis.vuong import vuong_test
lazy from fastirl.api.cloning import clone
lazy from fastirl.api.deployment import Policy, Reward
lazy from fastirl.api.fitting import fit
lazy from fastirl.api.result import Fit
lazy from fastirl.api.saving import load
lazy from fastirl.api.type_counts import compare_type_counts
lazy from fastirl.demonstrations import Demonstrations, PooledDemonstrations, Trips
lazy from fastirl.models.continuous.model import Continuous
lazy from fastirl.models.linear_quadratic.model import LinearQuadratic
lazy from fastirl.models.logit.model import Logit
lazy from fastirl.models.mixture.model import Mixture
lazy from fastirl.models.model_free.model import ModelFree
lazy from fastirl.models.network.model import RoadNetwork
lazy from fastirl.models.pooled import Pooled
lazy from fastirl.models.sampled.model import Sampled
lazy from fastirl.models.tabular.model import Tabular
lazy from fastirl.utils.exceptions import FitError, FitWarning, InputError

__version__ = "0.1.0"
__all__ = [
    "Continuous",
    "Demonstrations",
    "Fit",
    "FitError",
    "FitWarning",
    "InputError",
    "LinearQuadratic",
    "Logit",
    "Mixture",
    "ModelFree",
    "Policy",
    "Pooled",
    "PooledDemonstrations",
    "Reward",
    "RoadNetwork",
    "Sampled",
    "Tabular",
    "Trips",
    "clone",
    "compare",
    "compare_type_counts",
    "fit",
    "hold_out",
    "identify",
    "load",
    "plan",
    "run_scenario",
    "side_by_side",
    "vuong_test",
]


def __dir__() -> list[str]:
    """List all but `neural`: `help` resolves every listed name, and that one imports PyTorch."""
    return [name for name in globals() if name != "neural"]
