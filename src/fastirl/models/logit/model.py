"""The public conditional logit model: constructors and capabilities over a `LogitSpec`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Self, Unpack, override

import numpy as np

from fastirl.base.attribute_scaling import AttributeScaling
from fastirl.base.diagnostics import Identifiability, PlotBuilders, Plotting, SummaryNotes
from fastirl.base.feature_basis import FormulaFeatures, adopt_basis_of_theta
from fastirl.base.loss import Method, RankAnalysis
from fastirl.base.model import Model, ModelTags
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import (
    ChoiceCounting,
    ChoiceCounts,
    Modification,
    Outcomes,
    Prediction,
)
from fastirl.data.episodes import Episodes
from fastirl.io.table import OptionalColumnName
from fastirl.models.logit.cases import Cases, locate_choices
from fastirl.models.logit.loss import LogitLoss
from fastirl.models.logit.solution import LogitOutcomes, LogitSolution
from fastirl.models.logit.spec import LogitSpec
from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError
from fastirl.utils.formatting import format_count, truncate_list
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import Label, TableLike, ThetaLike
lazy from fastirl.models.logit.diagnostics import build_calibration_plot, count_choices
lazy from fastirl.models.logit.features import rebase_spec, unify_spec_bases
lazy from fastirl.models.logit.long_table import CaseOptions, Condition, build_from_long_table
lazy from fastirl.models.logit.modification import apply_changes, scale_attribute, scale_case_column
lazy from fastirl.models.logit.wide_table import (
    ActionsLike,
    AttributeColumns,
    build_from_wide_table,
)


class Logit(
    Model,
    Serializable,
    Prediction,
    ChoiceCounting,
    Modification,
    AttributeScaling,
    Plotting,
    SummaryNotes,
    Identifiability,
    FormulaFeatures,
):
    """The conditional logit: each case chooses one of its alternatives, and nothing follows.

    An alternative's probability is proportional to `exp(features @ theta)`. Build the model with
    `from_table` or `from_wide_table`, and fit it to its `demonstrations`.
    """

    def __init__(self, spec: LogitSpec) -> None:
        if not isinstance(spec, LogitSpec):
            raise InputError("Build a Logit with Logit.from_table or Logit.from_wide_table.")
        self.spec, self.names = spec, spec.names

    @classmethod
    def from_table(
        cls,
        table: TableLike,
        formula: str,
        *,
        case: str | Sequence[str] = "case",
        action: str = "action",
        chosen: OptionalColumnName = None,
        available: Condition | None = None,
        **options: Unpack[CaseOptions],
    ) -> Self:
        """Read a long table: one row for each alternative of each case, in any order.

        Parameters
        ----------
        table : path or data frame
            In any format of `Demonstrations.from_table`. Cases may have different alternatives.
        formula : str
            The features, over the table's columns. `C(action)` gives a constant for each action
            but the first, and `C(action):income` likewise the effects of a case-level column.
        case : str or list of str
            The columns that identify a case.
        action : str
            The column that names the alternative.
        chosen : str or False, optional
            The column of 1 and 0, true and false, or yes and no; or with the chosen action in
            every row of its case. By default `chosen` or `choice`. False reads no choices.
        available : str, optional
            A column of flags, or a condition. The other rows' attributes may be empty.
        **options
            Any of the following.

        Other Parameters
        ----------------
        weight, weight_type, cluster, covariates, where, encoding, decimal
            As in `Demonstrations.from_table`, with a case as the episode.

        Returns
        -------
        Logit
            Its cases and actions are in sorted order.

        Examples
        --------
        >>> import fastirl
        >>> rows = {"case": [1, 1, 2, 2], "action": [*"abab"], "chosen": [1, 0, 0, 1]}
        >>> rows["n"] = [10, 10, 30, 30]
        >>> model = fastirl.Logit.from_table(rows, "C(action)", weight="n")
        >>> fastirl.fit(model, model.demonstrations).theta.round(4).to_dict()
        {'C(action)[T.b]': 1.0986}
        """
        return cls(build_from_long_table(table, formula, case, action, chosen, available, options))

    @classmethod
    def from_wide_table(
        cls,
        table: TableLike,
        formula: str,
        *,
        chosen: OptionalColumnName = None,
        actions: ActionsLike | None = None,
        columns: AttributeColumns | None = None,
        available: Condition | Mapping[Label, Condition] | None = None,
        action: str = "action",
        case: str | Sequence[str] | None = None,
        **options: Unpack[CaseOptions],
    ) -> Self:
        """Read a wide table: one row for each case, and a column for each attribute and action.

        Parameters
        ----------
        table : path or data frame
        formula : str
            As in `from_table`. A name such as `time` reads the columns that join it with each
            action, in either order and any letter case: `time_car`, `time.car` or `CAR_TIME`.
        chosen : str or False, optional
            The column of chosen actions; by default `chosen`, `choice` or that named by `action`.
        actions : list, or dict from code in `chosen` to label, optional
            The alternatives; by default those that were chosen.
        columns : dict from attribute to dict, optional
            For some actions, the attribute's column, an expression or a number, as in
            `{"wait": {"car": 0, "bus": "headway / 2"}}`.
        available : str or dict, optional
            An attribute of flags, or a condition; or a dict from action to column or condition.
        action : str
            The name of the alternative in the formula. That of the `chosen` column works too.
        case : str or list of str, optional
            The columns that identify a case; by default, rows are numbered from 0.
        **options
            As in `from_table`. `where` is a condition on the wide table's columns.

        Returns
        -------
        Logit

        Examples
        --------
        >>> import fastirl
        >>> trips = {"choice": ["bus", "car"], "time_bus": [20, 45], "time_car": [25, 15]}
        >>> fastirl.Logit.from_wide_table(trips, "C(action) + time").names
        ('C(action)[T.car]', 'time')
        """
        return cls(
            build_from_wide_table(
                table, formula, case, action, chosen, actions, columns, available, options
            )
        )

    @cached_property
    def demonstrations(self) -> Cases:
        """The table's choices. They keep their alternatives, so `Fit.score` takes new ones."""
        if self.spec.chosen_rows is None:
            raise InputError(
                "This model has no observed choices. Read a table with `chosen`, or simulate them."
            )
        return Cases.from_choices(self.spec, self.spec.chosen_rows)

    @property
    def cases(self) -> Labels:
        """The labels of the N cases."""
        return self.spec.sets.cases

    @property
    def actions(self) -> Labels:
        """The labels of the A actions."""
        return self.spec.sets.actions

    @override
    def solve(self, theta: ThetaLike) -> LogitSolution:
        """Return the choice probabilities.

        Parameters
        ----------
        theta : (d,) array, dict or Series
            With the names of a fit's `theta`, the formula is evaluated on the fitted basis.

        Returns
        -------
        LogitSolution
            With `policy`, `values` and `simulate`.
        """
        spec = adopt_basis_of_theta(self, theta).spec
        return LogitSolution(spec, validate_theta(theta, spec.names))

    @override
    def changed(self, **changes: object) -> Self:
        """Return a modified copy of this model. `Fit.counterfactual` takes the same changes.

        Parameters
        ----------
        **changes
            `columns`: a dict from column to an expression, a number, or a dict from action to
            either. The formula is evaluated again, on the same basis. `available`: a condition
            that alternatives must also meet.

        Returns
        -------
        Logit
        """
        return self._with_spec(apply_changes(self.spec, changes))

    def __repr__(self) -> str:
        return f"Logit({len(self.names)} features, {self.format_description()})"

    @property
    @override
    def tags(self) -> ModelTags:
        return ModelTags(has_transitions=False)

    @override
    def format_description(self) -> str:
        low, high = int(self.spec.sets.sizes.min()), int(self.spec.sets.sizes.max())
        sizes = f"{low:,} to " * int(low < high) + format_count(high, "alternative")
        return f"Conditional logit: {format_count(len(self.cases), 'case')} with {sizes}"

    @override
    def build_loss(self, episodes: Episodes, method: Method) -> LogitLoss:
        spec, cases, rows = locate_choices(self.spec, episodes)
        weights, offsets = episodes.weights, episodes.action_sequences.offsets
        weights = weights if isinstance(episodes, Cases) else weights.repeat(episodes.lengths)
        return LogitLoss(
            spec.sets,
            spec.features,
            len(self.names),
            cases,
            rows,
            weights,
            offsets,
            episodes.episodes,
        )

    @override
    def adopt_basis(self, names: Iterable[object]) -> Self:
        return self._with_spec(rebase_spec(self.spec, names))

    @override
    def unify_bases(self, models: Sequence[Model]) -> list[Model]:
        logits = {index: model for index, model in enumerate(models) if isinstance(model, Logit)}
        specs = unify_spec_bases(
            {index: model.spec for index, model in logits.items()}, [m.names for m in models]
        )
        return [
            logits[index]._with_spec(specs[index]) if index in specs else model
            for index, model in enumerate(models)
        ]

    @property
    @override
    def alternatives(self) -> Labels:
        return self.actions

    @override
    def scale_attribute(self, attribute: str, index: int, factor: float) -> Self:
        return self._with_spec(scale_attribute(self.spec, attribute, index, factor))

    @override
    def scale_common_attribute(self, attribute: str, factor: float) -> Self | None:
        spec = scale_case_column(self.spec, attribute, factor)
        return None if spec is None else self._with_spec(spec)

    @override
    def compute_outcomes(self, theta: Floats) -> Outcomes:
        return LogitOutcomes(self.solve(theta))

    @override
    def count_choices(self, episodes: Episodes, theta: Floats) -> ChoiceCounts:
        return count_choices(self.spec, episodes, theta)

    @override
    def get_plot_builders(self, episodes: Episodes, theta: Floats) -> PlotBuilders:
        return {"calibration": partial(build_calibration_plot, self.spec, episodes, theta)}

    @override
    def format_notes(self, episodes: Episodes, theta: Floats) -> list[str]:
        is_constant = self.build_loss(episodes, "mle").analyze_rank().is_null_coordinate
        if not (names := [self.names[index] for index in np.flatnonzero(is_constant)]):
            return []
        return [
            f"A feature that is equal for all alternatives of a case cancels: "
            f"{', '.join(truncate_list(names, 5))}. Interact a case-level column with the action, "
            f"as in C({self.spec.sets.action_name}):{names[0]}."
        ]

    @override
    def analyze_rank(self) -> RankAnalysis:
        cases = Cases.from_choices(self.spec, self.spec.sets.offsets[:-1])
        return self.build_loss(cases, "mle").analyze_rank()

    @override
    def definition(self) -> dict[str, LogitSpec]:
        return {"choice_sets": self.spec}

    @classmethod
    @override
    def from_definition(cls, definition: dict[str, LogitSpec]) -> Self:
        return cls(definition["choice_sets"])

    def _with_spec(self, spec: LogitSpec) -> Self:
        return self if spec is self.spec else type(self)(spec)
