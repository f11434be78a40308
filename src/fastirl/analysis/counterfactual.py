"""Behavior and welfare before and after a change to the model or its coefficients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, override

import numpy as np
import pandas as pd

from fastirl.analysis.derived import compile_theta_expression
from fastirl.analysis.prediction import (
    USE_ARRAYS_HINT,
    add_approximation_error,
    check_table_exists,
    compute_outcomes,
    factorize_rows,
    replace_start,
)
from fastirl.analysis.propagation import (
    ThetaSampler,
    adopt_estimated_discount,
    build_result_columns,
    compute_first_stage_factor,
    format_remarks,
    iter_joint_deviations,
    propagate_fit_covariance,
    replace_estimated_discount,
)
from fastirl.base.behavior import check_model
from fastirl.base.error_sources import CountPerturbation
from fastirl.base.feature_basis import adopt_basis_of_theta, check_same_basis
from fastirl.base.model import Model, ModelPool
from fastirl.base.parameters import validate_theta
from fastirl.base.prediction import (
    DISCOUNT_NAME,
    KeyColumns,
    Modification,
    Outcomes,
    Prediction,
    ValueRange,
    zip_alternatives,
)
from fastirl.base.solution import SolvedModel
from fastirl.inference.delta_method import (
    DeltaMethodResult,
    ThetaFunction,
    compute_confidence_interval,
    iter_central_differences,
)
from fastirl.inference.fit_state import FitState
from fastirl.inference.intervals import compute_critical_value
from fastirl.report.documents import build_counterfactual_document
from fastirl.report.tables import Document, PrintableResult
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.memory import check_memory
from fastirl.utils.typing import ThetaLike

type ThetaChange = (
    ThetaLike
    | Mapping[str, float | str | Callable[[float], float]]
    | Callable[[pd.Series], ThetaLike]
)
"""The argument `theta` of `Fit.counterfactual`."""

_SCENARIO_COLUMNS = ("before", "after", "change")


class Counterfactual(PrintableResult, SolvedModel):
    """The result of `Fit.counterfactual`. Each table is computed on first access.

    A value that the data do not determine is NaN, and the `remark` in its row gives the cause.
    """

    def __init__(
        self,
        fit: FitState,
        theta: ThetaChange | None,
        model: Model | None,
        start: object,
        changes: dict[str, object],
        level: float,
        sampler: ThetaSampler | None,
    ) -> None:
        self.fit, self.level, self._sampler = fit, level, sampler
        self._critical_value = compute_critical_value(level, fit.uncertainty.degrees_of_freedom)
        self._changes, self._start = changes, start
        if message := fit.model.tags.counterfactual_unsupported_message:
            raise InputError(message)
        fit.model.require_capability(Prediction)
        fitted_model = fit.model.with_observed_start(fit.demonstrations)
        new_model = fitted_model if model is None else _align_model(model, fitted_model, fit)
        if isinstance(theta, Mapping | pd.Series):
            if {*new_model.names} <= {*theta.keys()}:  # all are replaced, perhaps by another fit's
                new_model = adopt_basis_of_theta(new_model, theta)
            check_same_basis(new_model.names, theta.keys())
        before, after = apply_changes(fitted_model, new_model, changes, start)
        self._joint_factor = compute_first_stage_factor(fit)
        self._count_perturbations = [
            self._make_count_perturbation(base_model, fitted_model)
            for base_model in (fitted_model, new_model)
        ]
        self.model: Model = after
        """The changed model."""
        self._models = before, after
        self._transform_theta = _build_theta_transform(theta, fit, after.names)
        self._is_theta_unchanged = theta is None and after.names == before.names
        self._outcomes = self._compute_outcomes(fit.estimate.theta)
        self._tables: dict[str, pd.DataFrame] = {}

    @property
    def theta(self) -> pd.Series:
        """The coefficients after the change, one for each feature of `model`."""
        index = pd.Index(self.model.names, dtype=object)  # an object index keeps the names' basis
        return pd.Series(self._transform_theta(self.fit.estimate.theta), index, name="theta")

    @cached_property
    def solution(self) -> Any:
        """The changed model solved at `theta`, for simulation. Undetermined values are included."""
        return self._outcomes[1].get_adapted_solution() or self.model.solve(self.theta.to_numpy())

    @property
    def policy(self) -> pd.DataFrame:
        """The probability of each choice, one row per choice."""
        return self.table("policy")

    @property
    def occupancy(self) -> pd.DataFrame:
        """The expected discounted count of each choice in an episode, one row per choice."""
        return self.table("occupancy")

    @property
    def shares(self) -> pd.DataFrame:
        """Each action's share of the decisions, discounted from the start; one row per action."""
        return self.table("shares")

    @property
    def long_run_shares(self) -> pd.DataFrame:
        """Each action's undiscounted share in the long run, if episodes never end."""
        if "long_run_shares" not in self._table_names:
            raise InputError(
                "long_run_shares needs a tabular model with no horizon and no terminal state, "
                f"before and after the change. Use one of {', '.join(self._table_names)}."
            )
        return self.table("long_run_shares")

    @property
    def welfare(self) -> pd.DataFrame:
        """The soft value of an episode, in units of reward: rows `before`, `after` and `change`."""
        return self.table("welfare")

    def table(self, name: str, **options: object) -> pd.DataFrame:
        """Return one of the model's tables, before and after the change.

        Parameters
        ----------
        name : str
            Such as "policy", "rewards", "occupancy", "shares", "long_run_shares" or "welfare".
        **options
            For a road network's tables, and `by_type` for a `Mixture`, as in `Fit.predict`.

        Returns
        -------
        DataFrame
            The labels, `before`, `after` and `change`, the `_se`, `_lower` and `_upper` of the last
            two, and `remark`. A scalar has the three as rows, with the columns of `Fit.derived`.
        """
        if options:
            return self._compute_table(name, options)
        if name not in self._tables:
            self._tables[name] = self._compute_table(name, options)
        return self._tables[name].copy(deep=False)

    @property
    def _table_names(self) -> list[str]:
        before, after = self._outcomes
        return [name for name in after.ranges if name in before.ranges]

    @property
    @override
    def _document(self) -> Document:
        table_names, long_run_shares = self._table_names, None
        notes = format_stranded_notes(self._outcomes[1])
        if "long_run_shares" in table_names:
            try:
                long_run_shares = self.long_run_shares
            except InputError as error:  # the chain mixes too slowly; the other rows are valid
                notes.append(str(error))
        tags = [member.tags for model in self._models for member in _list_members(model)]
        uses_transitions = long_run_shares is not None or any(tag.has_transitions for tag in tags)
        error_sources = ["the coefficients"]
        error_sources += ["the estimated discount"] * bool(self.fit.discount_error)
        error_sources += ["the estimated transitions"] * bool(
            self._joint_factor and uses_transitions
        )
        error_sources += ["the approximate solutions"] * bool(zip_alternatives(self._outcomes))
        return build_counterfactual_document(
            self.model.format_description(),
            self.welfare if "welfare" in table_names else None,
            self.shares if "shares" in table_names else None,
            table_names,
            self.level,
            long_run_shares=long_run_shares,
            is_discounted=any(tag.discount not in (None, 1) for tag in tags),
            error_sources=error_sources,
            notes=notes,
        )

    def _make_count_perturbation(
        self, model: Model, fitted_model: Model
    ) -> Callable[[Floats], Model]:
        """Return the map from a change in the fitted transition counts to `model` after it."""
        if self._joint_factor and (perturbation := model.get_capability(CountPerturbation)):
            return perturbation.make_count_perturbation(fitted_model)
        return lambda _: model

    def _compute_outcomes(
        self, theta: Floats, counts: Floats | None = None, discount: float | None = None
    ) -> tuple[Outcomes, Outcomes]:
        """Solve both models at a fitted `theta`, and any perturbed `counts` and `discount`."""
        before, after = self._models
        if counts is not None:
            before, after = (perturb_counts(counts) for perturb_counts in self._count_perturbations)
            before, after = apply_changes(before, after, self._changes, self._start)
        before = replace_estimated_discount(self.fit, before, discount)
        if self._changes.get("discount") is None:
            after = replace_estimated_discount(self.fit, after, discount)
        old_outcomes = compute_outcomes(before, theta)
        return old_outcomes, compute_outcomes(after, self._transform_theta(theta))

    def _compute_table(self, name: str, options: Mapping[str, object]) -> pd.DataFrame:
        before, after = self._outcomes
        check_table_exists(name, before, self._models[0])
        check_table_exists(name, after, self.model)
        before, after = before.with_options(name, options), after.with_options(name, options)
        value_range = after.ranges[name]
        old_values, new_values = before.compute_values(name), after.compute_values(name)
        check_memory(300 * len(new_values), f"A table of {len(new_values):,} rows", USE_ARRAYS_HINT)
        keys, old_rows, new_rows = join_keys(
            before.get_keys(name), after.get_keys(name), value_range
        )
        old_jvp, new_jvp = before.get_jvp(name), after.get_jvp(name)

        def stack_scenarios(old: Floats, new: Floats) -> Floats:
            stacked = np.empty((3, len(old_rows)))
            for index, (values, rows) in enumerate([(old, old_rows), (new, new_rows)]):
                # Row -1 selects the appended 0, for a choice that this scenario does not allow.
                stacked[index] = values if old_rows is new_rows else np.append(values, 0.0)[rows]
            np.subtract(stacked[1], stacked[0], out=stacked[2])
            return stacked.ravel()

        def compute_jvp(directions: Floats) -> Iterator[Floats]:
            if directions.size and old_jvp and new_jvp:
                new_directions = self._transform_directions(directions)
                yield from map(
                    stack_scenarios, old_jvp(directions), new_jvp(new_directions), strict=True
                )

        def compute_values(
            theta: Floats, counts: Floats | None = None, discount: float | None = None
        ) -> Floats:
            both = self._compute_outcomes(theta, counts, discount)
            old, new = (outcomes.with_options(name, options) for outcomes in both)
            return stack_scenarios(old.compute_values(name), new.compute_values(name))

        values, factor = stack_scenarios(old_values, new_values), self._joint_factor
        deviations = None
        if factor:
            deviations = iter_joint_deviations(self.fit, factor, compute_values, values)
        result = propagate_fit_covariance(
            self.fit,
            compute_values,
            list(zip(self._models, self._outcomes, strict=True)),
            values=values,
            deviations=deviations,
            jvp=compute_jvp if old_jvp and new_jvp else None,
            is_table=True,
        )
        if alternatives := zip_alternatives([before, after]):
            other_values = [
                stack_scenarios(old.compute_values(name), new.compute_values(name))
                for old, new in alternatives
            ]
            errors = add_approximation_error(result.standard_errors, values, other_values)
            result = replace(result, standard_errors=errors)
        limits = self._compute_limits(result, value_range)
        if self._sampler is not None:
            percentiles = self._sampler.compute_percentile_interval(
                self.fit, compute_values, result, self.level, factor, is_table=True
            )
            if alternatives:  # the draws share one approximation, so they lack its error
                percentiles = np.fmin(percentiles[0], limits[0]), np.fmax(percentiles[1], limits[1])
            limits = np.where(np.isfinite(result.standard_errors), percentiles, limits)
        columns, remarks = build_result_columns(result, *limits), format_remarks(self.fit, result)
        if not keys:
            return pd.DataFrame(
                columns | {"remark": np.asarray(remarks)}, pd.Index(_SCENARIO_COLUMNS)
            )
        columns = {key: column.reshape(3, len(old_rows)) for key, column in columns.items()}
        if value_range == "real":  # a choice that is not allowed has no reward
            is_missing = np.array([old_rows, new_rows, np.minimum(old_rows, new_rows)]) < 0
            for column in columns.values():
                column[is_missing] = np.nan
        return _build_wide_table(keys, columns, remarks)

    def _transform_directions(self, directions: Floats) -> Floats:
        """Map (d, k) directions of the fitted theta to directions of the changed theta."""
        if self._is_theta_unchanged:
            return directions
        theta = self.fit.estimate.theta
        return np.column_stack(
            list(iter_central_differences(self._transform_theta, theta, directions))
        )

    def _compute_limits(self, result: DeltaMethodResult, value_range: ValueRange) -> Floats:
        """Return the (2, 3 n) confidence limits of stacked scenarios. A change is unbounded."""
        values, errors = result.values, result.standard_errors
        split = len(values) // 3 * 2
        level_limits = compute_confidence_interval(
            values[:split], errors[:split], self._critical_value, value_range
        )
        change_limits = compute_confidence_interval(
            values[split:], errors[split:], self._critical_value, "real"
        )
        return np.hstack([level_limits, change_limits])


def _build_wide_table(
    keys: KeyColumns, columns: dict[str, Floats], remarks: pd.Categorical
) -> pd.DataFrame:
    """Return n rows, given (3, n) result columns and their 3 n remarks."""
    table: dict[str, object] = {
        **keys,
        **dict(zip(_SCENARIO_COLUMNS, columns["estimate"], strict=True)),
    }
    for index in (1, 2):
        for statistic in ("se", "lower", "upper"):
            table[f"{_SCENARIO_COLUMNS[index]}_{statistic}"] = columns[statistic][index]
    codes = remarks.codes.reshape(columns["estimate"].shape).max(axis=0)
    table["remark"] = pd.Categorical.from_codes(codes, dtype=remarks.dtype)
    return pd.DataFrame(table, copy=False)


def apply_changes(
    before: Model, after: Model, changes: Mapping[str, object], start: object
) -> tuple[Model, Model]:
    """Apply the keyword `changes` to `after`, and any `start` to both models."""
    if changes:
        after = after.require_capability(Modification).changed(**changes)
    if start is not None:
        before, after = (replace_start(model, start, changes) for model in (before, after))
    return before, after


def format_stranded_notes(outcomes: Outcomes) -> list[str]:
    """Return a paragraph on any trips that a change leaves without a route."""
    if "stranded" not in outcomes.ranges or not (
        count := outcomes.compute_values("stranded").sum()
    ):
        return []
    return [
        f"The change leaves {count:,.6g} trips without a route; the table stranded lists them. "
        "They carry no flow, and the change in welfare omits their loss."
    ]


def _list_members(model: Model) -> Sequence[Model]:
    """Return the models of a pool, or else `model` alone."""
    return model.models if isinstance(model, ModelPool) else [model]


def _align_model(model: Model, fitted_model: Model, fit: FitState) -> Model:
    """Return the user's `model` with the feature basis and the start of the fitted one."""
    check_model(model)
    if model is not fit.model:
        members = _list_members(fitted_model)
        model = model.adopt_basis([name for member in members for name in member.names])
        model = adopt_estimated_discount(fit, model)
    return model.with_start_of(fitted_model, fit.demonstrations)


def _build_theta_transform(change: Any, fit: FitState, names: tuple[str, ...]) -> ThetaFunction:
    """Return the map from the fitted theta to that of the features `names` after `change`."""
    fitted_names = fit.model.names
    if callable(change):
        return lambda theta: validate_theta(
            change(pd.Series(theta, fitted_names, copy=True)), names
        )
    if change is not None and not isinstance(change, Mapping | pd.Series):
        constant = validate_theta(change, names)
        return lambda _: constant
    rules = {} if change is None else {str(name): rule for name, rule in change.items()}
    for name in sorted(set(fitted_names) - set(names)):
        rule = rules.pop(name, None)
        if not isinstance(rule, Real) or rule != 0:
            raise InputError(
                f"Feature {name!r} was fitted, but the new model lacks it. Add it to that model "
                f"or, if it is 0 there, pass theta={{{str(name)!r}: 0}}."
            )
    for name in rules.keys() - names:
        if name == DISCOUNT_NAME:
            raise InputError("Change the discount with the argument `discount`, not in `theta`.")
        raise InputError(
            f"theta names {name!r}, which is not a feature.{Labels(names).format_suggestion(name)} "
            "Use the model's feature names."
        )
    for name in set(names) - set(fitted_names):
        if name not in rules or callable(rules[name]):
            raise InputError(
                f"Feature {name!r} was not fitted, so it has no coefficient. Pass "
                f"theta={{{name!r}: value}}."
            )

    index = fit.theta.index
    fitted_indices = {name: j for j, name in enumerate(fitted_names)}
    source_indices = np.array([fitted_indices.get(name, 0) for name in names])
    changed_indices = {name: j for j, name in enumerate(names) if name in rules}
    expressions = {
        name: compile_theta_expression(rule)
        for name, rule in rules.items()
        if isinstance(rule, str)
    }

    def apply_rule(name: str, theta: Floats) -> Any:
        if name in expressions:
            return expressions[name](pd.Series(theta, index))
        rule = rules[name]
        return rule(float(theta[fitted_indices[name]])) if callable(rule) else rule

    def transform_theta(theta: Floats) -> Floats:
        new_theta = theta[source_indices]
        if changed_indices:
            values = [apply_rule(name, theta) for name in changed_indices]
            new_theta[[*changed_indices.values()]] = validate_theta(values, tuple(changed_indices))
        return new_theta

    return transform_theta


def join_keys(
    old: KeyColumns, new: KeyColumns, value_range: ValueRange
) -> tuple[KeyColumns, Ints, Ints]:
    """Return the outer join of two tables' keys, and each row's index in each table, or -1."""
    if list(old) != list(new):
        # A count over all steps is not comparable with the count at each step.
        if set(old) ^ set(new) != {"step"} or value_range == "positive":
            raise InputError(
                f"This table is indexed by {', '.join(old)} before the change, and by "
                f"{', '.join(new)} after it, so its rows do not match. Use `solution` for the "
                "changed model alone."
            )
    elif all(np.array_equal(old[name], new[name]) for name in old):
        rows = np.arange(np.size(next(iter(old.values())), 0) if old else 1)
        return old, rows, rows
    shared_names = [name for name in old if name in new]
    stacked = {name: np.concatenate([old[name], new[name]]) for name in shared_names}
    old_count = np.size(old[shared_names[0]], 0)
    codes = factorize_rows(stacked.values(), len(stacked[shared_names[0]]))
    old_codes, new_codes = codes[:old_count], codes[old_count:]
    old_rows, new_rows = np.full((2, codes.max() + 1), -1)
    old_rows[old_codes] = np.arange(old_count)
    new_rows[new_codes] = np.arange(len(new_codes))
    if len(old) == len(new):
        source_rows = np.where(old_rows >= 0, old_rows, old_count + new_rows)
        return {name: column[source_rows] for name, column in stacked.items()}, old_rows, new_rows
    # The table without steps is broadcast over the steps of the other.
    if "step" in old:
        return old, np.arange(old_count), new_rows[old_codes]
    return new, old_rows[new_codes], np.arange(len(new_codes))
