"""`Sampled`, the public class of the importance sampling family."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from fastirl.base.diagnostics import (
    Divergences,
    Identifiability,
    PlotBuilders,
    Plotting,
    PolicyComparison,
    SummaryNotes,
)
from fastirl.base.error_sources import MonteCarlo
from fastirl.base.loss import Method, RankAnalysis
from fastirl.base.model import Model, ModelTags
from fastirl.base.parameters import validate_theta
from fastirl.base.plot_specs import Curve, CurvePlot, MultiPanelPlot, ScatterPlot
from fastirl.base.prediction import Prediction
from fastirl.data.episodes import Episodes
from fastirl.demonstrations import Demonstrations
from fastirl.models.sampled.draws import TiltedDistribution
from fastirl.models.sampled.inputs import TrajectoryTable
from fastirl.models.sampled.loss import SampledLoss
from fastirl.models.sampled.solution import (
    SampledOutcomes,
    SampledSolution,
    compute_draw_divergences,
)
from fastirl.models.sampled.spec import SampledSpec
from fastirl.utils.arrays import Array, Floats, validate_number, validate_numeric
from fastirl.utils.exceptions import FitError, InputError
from fastirl.utils.formatting import format_count
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import Label, TableLike, ThetaLike

# With fewer effective draws per start, the estimate of their error is itself unreliable.
MIN_EFFECTIVE_DRAWS = 20
_MAX_PANELS = 12


class Sampled(
    Model,
    Serializable,
    Prediction,
    MonteCarlo,
    SummaryNotes,
    Plotting,
    Identifiability,
    PolicyComparison,
):
    """Deterministic dynamics of any dimension, known through trajectories drawn from a reference.

    Behavior is the reference policy, tilted by exp(theta . totals / temperature). So the soft
    value of a start is temperature * log mean(weight * exp(theta . totals / temperature)), over
    the draws from that start.

    Parameters
    ----------
    totals : array, dict or data frame
        Each draw's feature totals: a (draws, d) or (starts, draws, d) array, a list of (draws, d)
        arrays, one per start, or columns by name.
    starts : labels or a column's name, optional
        Each draw's start or prompt; with an axis of starts, their names. By default there is one.
    weights, log_weights : array or a column's name, optional
        For draws from a policy other than the reference: the ratio of the reference density to
        the density of that policy.
    temperature : float
        Positive, in units of reward.
    names : sequence of labels, optional
        Names for the features (by default x0, x1, ...), or the columns to use.

    Notes
    -----
    The log-likelihood is relative to the reference. `fit` raises `FitError` if the effective sample
    size is below 20 per start, if the demonstrations lie outside the range of the draws, or if they
    differ in a feature that is constant within each start's draws. Solving at a theta with an
    effective sample size below 10 raises `InputError`.

    `predict` and `rewards` have a row for each draw, and their intervals are conditional on the
    draws. `compare` and `identify` ignore Monte Carlo error. The certificate does not apply.

    Examples
    --------
    >>> import fastirl
    >>> model = Sampled({"heads": [0, 1] * 500})
    >>> tosses = model.demonstrations({"heads": [1, 0]}, weights=[30, 10])
    >>> fastirl.fit(model, tosses).theta.round(4).to_dict()
    {'heads': 1.0986}
    """

    def __init__(
        self,
        totals: ArrayLike | Sequence[ArrayLike] | TableLike,
        *,
        starts: str | Iterable[Label] | None = None,
        weights: str | ArrayLike | None = None,
        log_weights: str | ArrayLike | None = None,
        temperature: float = 1.0,
        names: Iterable[Label] | None = None,
    ) -> None:
        temperature = validate_number(temperature, "temperature", minimum=0, exclusive=True)
        table = TrajectoryTable(
            totals, names, "draw", starts=starts, weights=weights, log_weights=log_weights
        )
        self.names = table.names
        self._spec = SampledSpec.from_table(table, temperature)

    def demonstrations(
        self,
        totals: ArrayLike | Sequence[ArrayLike] | TableLike,
        *,
        starts: str | Iterable[Label] | None = None,
        weights: str | ArrayLike | None = None,
        weight_type: str | None = None,
        clusters: str | ArrayLike | None = None,
    ) -> Demonstrations:
        """Return observed trajectories, given their feature totals and starts.

        Parameters
        ----------
        totals : array, dict or data frame
            In any form that `Sampled` accepts. Columns are matched to the features by name.
        starts : labels or a column's name, optional
            As for `Sampled`; required if the model has several starts.
        weights, clusters : array or a column's name, optional
            One entry per trajectory, as for `Demonstrations`.
        weight_type : "frequency" or "sampling", optional
            As for `Demonstrations`.

        Returns
        -------
        Demonstrations
            Episodes of one decision, whose state is the start and whose action is the (d,) totals.
        """
        table = TrajectoryTable(
            totals, self.names, "demonstration", starts=starts, weights=weights, clusters=clusters
        )
        labels = table.validate_starts()
        if labels is None:
            if len(self.starts) > 1:
                raise InputError(
                    f"The draws have {len(self.starts):,} starts. Pass the start of each "
                    "demonstration in `starts`."
                )
            labels = self.starts.array.repeat(len(table.totals))
        demonstrations = Demonstrations(
            labels[:, None],
            table.totals[:, None],
            weights=table.get_row_option("weights"),
            weight_type=weight_type,
            clusters=table.get_row_option("clusters"),
        )
        self._spec.encode_starts(demonstrations)  # raises now if a start has no draws
        return demonstrations

    @property
    def temperature(self) -> float:
        """The temperature, in units of reward."""
        return self._spec.temperature

    @property
    def totals(self) -> Floats:
        """(draw_count, d): the feature totals of the draws, in input order."""
        return self._spec.totals

    @property
    def starts(self) -> Labels:
        """(start_count,): the start labels."""
        return self._spec.starts

    @property
    def draw_start_labels(self) -> Array:
        """(draw_count,): the label of each draw's start."""
        return self._spec.draw_start_labels

    @property
    @override
    def tags(self) -> ModelTags:
        return ModelTags(
            temperature=self.temperature,
            certificate_unsupported_reason=(
                "it does not apply to a Sampled model, whose values are estimates from draws"
            ),
        )

    def __repr__(self) -> str:
        return f"Sampled({len(self.names)} features, {self.format_description()})"

    @override
    def format_description(self) -> str:
        return (
            f"{format_count(len(self.totals), 'draw')} from "
            f"{format_count(len(self.starts), 'start')}, temperature {self.temperature:g}"
        )

    @override
    def solve(self, theta: ThetaLike) -> SampledSolution:
        """Return the soft-optimal behavior at given coefficients.

        Parameters
        ----------
        theta : (d,) array, dict or Series
            The coefficients, in the order of the features or by name.

        Returns
        -------
        SampledSolution
        """
        return SampledSolution(self._spec, validate_theta(theta, self.names))

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> SampledLoss:
        return SampledLoss.from_episodes(self._spec, episodes, method)

    @override
    def with_observed_start(self, episodes: Episodes) -> Self:
        counts = np.bincount(self._spec.encode_starts(episodes), episodes.weights, len(self.starts))
        return self._with_spec(copy.replace(self._spec, start_probabilities=counts / counts.sum()))

    @override
    def analyze_rank(self) -> RankAnalysis:
        return self._spec.draws.analyze_rank(self._spec.start_probabilities)

    @override
    def compute_divergences(self, a: object, b: object) -> Divergences:
        return compute_draw_divergences(
            self._validate_distribution(a, "a"),
            self._validate_distribution(b, "b"),
            self._spec.start_probabilities,
        )

    @override
    def compute_outcomes(self, theta: Floats) -> SampledOutcomes:
        return SampledOutcomes(SampledSolution(self._spec, theta))

    @override
    def check_effective_sample_size(self, episodes: Episodes, theta: Floats) -> None:
        mean_ess, min_ess, start = self._summarize_effective_sample_size(episodes, theta)
        if mean_ess < MIN_EFFECTIVE_DRAWS:
            raise FitError(
                f"This fit has too few effective draws: {mean_ess:.1f} per start ({min_ess:.1f} "
                f"for start {start!r}), below the minimum of {MIN_EFFECTIVE_DRAWS}. The "
                "demonstrations are near or outside the convex hull of the draws. Take more "
                "draws, or draw from a policy closer to the expert's and pass `log_weights`."
            )

    @override
    def compute_monte_carlo_error(self, episodes: Episodes, theta: Floats) -> Floats:
        loss = self.build_loss(episodes, "mle")
        return loss.evaluate(theta).distribution.compute_monte_carlo_error(loss.start_counts)

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        mean_ess, min_ess, start = self._summarize_effective_sample_size(episodes, theta)
        detail = f" per start, with a minimum of {min_ess:,.0f} for start {start!r}"
        return [
            f"The effective sample size is {mean_ess:,.0f} draws"
            f"{detail if len(self.starts) > 1 else ''}. "
            "The log-likelihood is relative to the reference policy's."
        ]

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        loss = self.build_loss(episodes, "mle")
        distribution, counts = loss.evaluate(theta).distribution, loss.start_counts

        def build_totals_plot() -> MultiPanelPlot:
            panels = []
            for j, name in enumerate(self.names[:_MAX_PANELS]):
                sums = np.bincount(loss.start_indices, episodes.weights * loss.totals[:, j])
                means = np.array([distribution.means[:, j], sums / counts])
                x, y = self.temperature * (means + loss.draws.centers[:, j])
                panels.append(ScatterPlot(name, "predicted", "observed", x, y, counts))
            return MultiPanelPlot("Mean totals, by start", panels)

        def build_sample_size_plot() -> CurvePlot:
            sizes = np.sort(distribution.effective_sample_sizes)
            curve = Curve("", np.arange(len(sizes)), sizes, style="both")
            return CurvePlot(
                "Effective sample size", "starts, in order", "draws", [curve], is_log_y=True
            )

        return {"totals": build_totals_plot, "draws": build_sample_size_plot}

    @override
    def definition(self) -> dict[str, Any]:
        spec = self._spec
        has_start_axis = len(spec.shape) == 2
        return {
            "totals": spec.totals.reshape(*spec.shape, -1),
            "starts": spec.starts.array if has_start_axis else spec.draw_start_labels,
            "log_weights": spec.log_weights.reshape(spec.shape),
            "temperature": spec.temperature,
            "names": spec.names,
        }

    def _with_spec(self, spec: SampledSpec) -> Self:
        """Return a copy with `spec`, bypassing the constructor, which would copy the draws."""
        model = copy.copy(self)
        model._spec = spec
        return model

    def _validate_distribution(self, behavior: object, name: str) -> TiltedDistribution:
        """Return the distribution of `behavior`: a solution, or one probability per draw."""
        spec = self._spec
        if isinstance(behavior, SampledSolution):
            if spec.has_same_draws(behavior.spec):
                return behavior.distribution
        elif np.asarray(behavior).shape == spec.shape:
            probabilities = validate_numeric(behavior, name).ravel()[spec.sort_order]
            sums = np.add.reduceat(probabilities, spec.draws.offsets[:-1])
            if probabilities.min() >= 0 and np.allclose(sums, 1):
                with np.errstate(divide="ignore"):
                    return TiltedDistribution(spec.draws, np.log(probabilities))
        raise InputError(
            f"{name} must be a theta, the fit or solution of a model with these same draws, or "
            "probabilities for each start's draws. To use the reward of another model, pass "
            "`fit.theta`."
        )

    def _summarize_effective_sample_size(
        self, episodes: Episodes, theta: Floats
    ) -> tuple[float, float, Label]:
        """Return the harmonic mean over the episodes, the minimum, and the start that has it."""
        loss = self.build_loss(episodes, "mle")
        distribution = loss.evaluate(theta).distribution
        sizes = distribution.effective_sample_sizes
        start = self.starts[np.flatnonzero(loss.is_observed_start)[sizes.argmin()]]
        return distribution.compute_harmonic_mean_ess(loss.start_counts), float(sizes.min()), start
