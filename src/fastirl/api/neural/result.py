"""`NeuralFit`: a trained reward network, and the behavior that it implies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

import numpy as np
import pandas as pd
import torch
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from fastirl.api.neural.network import RewardNetwork
from fastirl.base.diagnostics import Plotting
from fastirl.base.model import Model
from fastirl.base.plot_specs import Curve, CurvePlot
from fastirl.base.rewards import NonlinearReward
from fastirl.base.solution import FitResult
from fastirl.demonstrations import Demonstrations, validate_demonstrations
from fastirl.serialization.fit_format import NeuralFitRecord, write_neural_fit
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.typing import FilePath
lazy from fastirl.analysis.plotting import NON_UNIQUE_NOTE, render_plot

_UNIT_THETA = np.ones(1)


@dataclass(frozen=True, repr=False, eq=False)
class NeuralFit(FitResult):
    """The result of `fastirl.neural.fit` or `clone`. `fastirl.compare` accepts it."""

    model: Model
    demonstrations: Demonstrations
    network: RewardNetwork
    """The trained copy, from features in the user's units to rewards."""
    method: str
    status: str
    """One of "stopped early", by the held-out episodes, "converged" and "out of steps"."""
    losses: Floats
    """(steps + 1, 2): the values of `history`."""
    best_step: int
    """The step whose weights `network` has."""
    _saved_log_likelihood: float | None = None

    def __repr__(self) -> str:
        return f"<NeuralFit by {self.method}: {self.status}>"

    @property
    def history(self) -> pd.DataFrame:
        """By step: the training `loss` and the `held_out` log-likelihood, in nats per decision."""
        steps = pd.RangeIndex(len(self.losses), name="step")
        return pd.DataFrame(self.losses, steps, pd.Index(["loss", "held_out"]), copy=True)

    @cached_property
    def rewarded(self) -> Model:
        """The model with one feature, the learned reward, whose coefficient is 1."""
        model = self.model.with_observed_start(self.demonstrations)
        return model.require_capability(NonlinearReward).with_reward(self.network.of)

    @cached_property
    @override
    def solution(self) -> Any:
        """The soft-optimal behavior, with `policy`, `values` and `simulate`."""
        return self.rewarded.solve(_UNIT_THETA)

    @cached_property
    def log_likelihood(self) -> float:
        """The summed log-probability of the observed actions, held-out ones included."""
        if self._saved_log_likelihood is not None:
            return self._saved_log_likelihood
        return self.score(self.demonstrations) * self.demonstrations.decisions

    def score(self, demonstrations: Demonstrations) -> float:
        """Return the log-likelihood of `demonstrations` per decision.

        Parameters
        ----------
        demonstrations : Demonstrations

        Returns
        -------
        float
            In nats.
        """
        loss = self.rewarded.build_loss(validate_demonstrations(demonstrations), "mle")
        return -loss.evaluate(_UNIT_THETA).value / demonstrations.decisions

    def summary(self) -> str:
        """Describe the network, the data and the training run.

        Returns
        -------
        str
        """
        data, held_out = self.demonstrations, self.losses[self.best_step, 1]
        weight_count = sum(weight.numel() for weight in self.network.network.parameters())
        held_out_text = "nothing was held out" if np.isnan(held_out) else f"{held_out:.4f} held out"
        episode_count, decision_count = data.sample_size
        return (
            f"A network of {format_count(weight_count, 'weight')}, fitted by {self.method} to "
            f"{format_count(decision_count, 'decision')} in "
            f"{format_count(episode_count, 'episode')}\n"
            f"{self.model.format_description()}\n"
            f"{self.status.capitalize()}; kept step {self.best_step} of {len(self.losses) - 1}\n"
            f"Log-likelihood per decision: {self.log_likelihood / data.decisions:.4f} in all; "
            f"{held_out_text}\n\n"
            "There are no standard errors. The reward is not identified, so interpret only the\n"
            "policy, in states that the data cover."
        )

    def plot(
        self, kind: str = "convergence", *, ax: Axes | None = None, **options: object
    ) -> Figure:
        """Plot the fit, as `Fit.plot` does. Needs the `plot` extra.

        Parameters
        ----------
        kind : str
            "convergence", or one of the model's own kinds.
        ax : Axes, optional
            By default, the axes of a new figure.
        **options
            As for `Fit.plot`.

        Returns
        -------
        matplotlib.figure.Figure
        """
        plotting = self.rewarded.get_capability(Plotting)
        builders = {
            "convergence": self._build_convergence_plot,
            **(plotting.get_plot_builders(self.demonstrations, _UNIT_THETA) if plotting else {}),
        }
        note = NON_UNIQUE_NOTE if kind in ("reward", "value") else ""
        return render_plot(builders, kind, ax, options, note)

    def save(self, path: FilePath) -> None:
        """Write the weights, the model and the data, for `fastirl.load(path, network=...)`.

        Parameters
        ----------
        path : str or PathLike
        """
        record = NeuralFitRecord(
            model=self.model,
            demonstrations=self.demonstrations,
            network=self.network.network,
            weights={name: value.numpy() for name, value in self.network.state_dict().items()},
            method=self.method,
            status=self.status,
            losses=self.losses,
            best_step=self.best_step,
            log_likelihood=self.log_likelihood,
        )
        write_neural_fit(record, path)

    def _build_convergence_plot(self) -> CurvePlot:
        steps, (losses, scores) = np.arange(len(self.losses)), self.losses.T
        curves = [Curve("training", steps, losses)]
        if not np.isnan(scores).all():
            curves.append(Curve("held out", steps, -scores))
        return CurvePlot(
            f"Training: kept step {self.best_step}", "step", "loss per decision", curves
        )


def restore_neural_fit(record: NeuralFitRecord) -> tuple[NeuralFit, float]:
    """Return the saved fit, which keeps its saved log-likelihood, and the recomputed value."""
    network = RewardNetwork(record.network, len(record.model.names))
    try:
        network.load_state_dict(
            {name: torch.tensor(array) for name, array in record.weights.items()}
        )
    except RuntimeError as error:
        raise InputError(
            f"The network is not shaped like the one that was saved. {error}"
        ) from None
    fit = NeuralFit(
        record.model,
        record.demonstrations,
        network,
        record.method,
        record.status,
        record.losses,
        record.best_step,
        record.log_likelihood,
    )
    return fit, fit.score(fit.demonstrations) * fit.demonstrations.decisions
