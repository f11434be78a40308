"""The design matrix of a formula, on a given basis or on one derived from the rows."""

import hashlib
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.materializers import FactorValues
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term
from formulaic.transforms.contrasts import TreatmentContrasts
from scipy import sparse

from fastirl.base.feature_basis import Basis, merge_levels
from fastirl.formulas.factors import compile_factor, to_float
from fastirl.formulas.label_checks import check_compared_labels
from fastirl.utils.arithmetic import Operand, get_dtype_kind, widen_column
from fastirl.utils.arrays import Array, Bools, Floats, find_first_true
from fastirl.utils.compound_labels import sort_labels
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.typing import Label

type FormulaColumns = Mapping[str, Array]

_PROBE_ROW_COUNT = 32
_BLOCK_ROW_COUNT = 4096


@dataclass(frozen=True)
class DesignMatrix:
    """The features of a formula, with one row for each of its input rows."""

    values: sparse.csc_array | list[Floats]
    """The matrix or, if the formula has no categories, its dense columns."""
    names: list[str]
    input_columns: list[set[str]]
    """For each feature, the columns that it depends on."""
    basis: Basis
    constant_index: int | None

    @cached_property
    def matrix(self) -> sparse.csc_array:
        """(n, d)."""
        if isinstance(self.values, list):
            return sparse.csr_array(np.array(self.values, float)).T
        return self.values

    @property
    def is_zero(self) -> Bools:
        """For each feature, whether it is 0 in every row."""
        if isinstance(self.values, list):
            return np.array([not (column[:64].any() or column.any()) for column in self.values])
        return self.matrix.count_nonzero(axis=0) == 0

    def select_features(
        self,
        names: Sequence[str],
        format_row: Callable[[int], str] = "row {}".format,
        *,
        ignored: Sequence[str] = ("constant",),
    ) -> Floats:
        """Return the features `names` as a dense array, (n, len(names)).

        Raises an `InputError` if one is not finite, or if a row has a category that `names` lack.
        Those `ignored` may be left out. `format_row` gives a row's location for the message.
        """
        index_by_name = {name: index for index, name in enumerate(self.names)}
        if absent := [name for name in names if name not in index_by_name]:
            raise InputError(
                f"On these rows the formula does not give the fitted feature {absent[0]!r}. Give "
                "each column the type that it had in the fit: numbers or text."
            )
        for name in sorted(index_by_name.keys() - {*names, *ignored}):
            if len(rows := self.matrix[:, [index_by_name[name]]].nonzero()[0]):
                raise InputError(
                    f"At {format_row(int(rows[0]))}, the formula gives the feature {name!r}, "
                    "which has no coefficient: that category was not fitted. Correct the label, "
                    "or fit again with data that have it."
                )
        row_count = len(self.values[0]) if isinstance(self.values, list) else self.values.shape[0]
        values = np.zeros((row_count, len(names)))
        self.write_features(names, values, format_row)
        return values

    def write_features(
        self, names: Sequence[str], output: Floats, format_row: Callable[[int], str]
    ) -> None:
        """Write the features `names`, which must be finite, to the first columns of zeros."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        indices = [index_by_name[name] for name in names]
        if isinstance(self.values, list):
            columns = [self.values[index] for index in indices]
            for start in range(0, len(output), _BLOCK_ROW_COUNT):  # a block stays in the cache
                rows = slice(start, start + _BLOCK_ROW_COUNT)
                for index, column in enumerate(columns):
                    output[rows, index] = column[rows]
        else:
            entries = self.values[:, indices].tocoo()
            output[entries.row, entries.col], columns = entries.data, [entries.data]
        if not all(np.isfinite(column).all() for column in columns):
            row, index = find_first_true(~np.isfinite(output))
            raise InputError(
                f"At {format_row(row)}, feature {names[index]!r} is {output[row, index]}. "
                "Write the formula so that it is finite in every row."
            )


class Formula:
    """A parsed formula over the columns `column_names`, of which it reads `input_columns`.

    Columns are 1-D arrays of numbers, or of text with dtype object.

    Examples
    --------
    >>> formula = Formula("center(x) + kind", ["x", "kind"])
    >>> kinds = np.array(["a", "b"], object)
    >>> fitted = formula.build_design({"x": np.array([1, 3]), "kind": kinds}, {})
    >>> fitted.names
    ['constant', 'center(x)', 'kind[T.b]']
    >>> design = formula.build_design({"x": np.array([7]), "kind": kinds[1:]}, fitted.basis)
    >>> design.select_features(fitted.names).tolist()
    [[1.0, 5.0, 1.0]]
    """

    def __init__(self, text: str, column_names: Sequence[str]) -> None:
        self.text, self._column_names = text, column_names
        self._remedy = (
            f"Write it as the right side of a formula, over {', '.join(map(repr, column_names))}."
        )
        if "~" in text.split("(")[0]:
            raise InputError(f"The formula {text!r} gives no features. {self._remedy}")
        with self._translate_errors():
            terms = _parse_terms(text)
            if not isinstance(terms, formulaic.SimpleFormula):
                raise InputError(f"The formula {text!r} has several parts. {self._remedy}")
            self._terms = terms
            self._factors = [
                factor
                for term in terms
                for factor in term.factors
                if factor.eval_method is not Factor.EvalMethod.LITERAL
            ]
            self._factor_sources = {
                factor.expr: factor.expr
                if factor.eval_method is Factor.EvalMethod.PYTHON
                else f"`{factor.expr}`"
                for factor in self._factors
            }
            compiled = {name: compile_factor(code) for name, code in self._factor_sources.items()}
        self._compiled_factors = compiled
        self._calls = {key for code in compiled.values() for key in code.calls}
        self.factor_inputs = {
            name: code.identifiers & {*column_names} for name, code in compiled.items()
        }
        self.input_columns = [
            name
            for name in column_names
            if any(name in inputs for inputs in self.factor_inputs.values())
        ]
        if not self.input_columns:
            raise InputError(f"The formula {text!r} gives no features. {self._remedy}")
        # formulaic only looks up the values that `evaluate_factor` computes.
        for factor in self._factors:
            factor.eval_method = Factor.EvalMethod.LOOKUP

    def __reduce__(self) -> tuple[type[Formula], tuple[str, Sequence[str]]]:
        return Formula, (self.text, self._column_names)  # compiled code cannot be pickled

    def check_labels(self, labels: FormulaColumns) -> None:
        """Raise if the formula compares a column with a label that it never has."""
        for name, code in self._factor_sources.items():
            if code != f"`{name}`":
                check_compared_labels(code, "The formula", labels)

    def list_factors(self, feature: str) -> list[str]:
        """Return the factors of a feature, which need not be all those of its term."""
        return [
            name
            for name in self._factor_sources
            if name in feature and re.search(rf"(^|:){re.escape(name)}($|[:\[])", feature)
        ]

    def find_exponent(self, feature: str, column: str) -> float:
        """Return p if a feature is `column ** p` times a function of other columns; else NaN."""
        factors = self.list_factors(feature)
        return sum(self._compiled_factors[name].find_exponent(column) for name in factors)

    def list_calls(self, name: str) -> list[str]:
        """Return the text of each function call in a factor."""
        return self._compiled_factors[name].calls

    def is_numeric_column(self, name: str, columns: FormulaColumns) -> bool:
        """Return whether the value of the factor `name` is the numeric column of that name."""
        return name in columns and columns[name].dtype.kind in "if"

    def evaluate_factor(self, name: str, columns: FormulaColumns, basis: Basis) -> Operand:
        """Return a factor's value, and add to `basis` the transform parameters that it lacks."""
        is_column = self._factor_sources[name] == f"`{name}`" and name in columns
        if is_column and columns[name].dtype.kind in "biuf":
            return columns[name].astype(float, copy=False)
        series = {key: pd.Series(widen_column(columns[key])) for key in self.factor_inputs[name]}
        with self._translate_errors(name), np.errstate(all="ignore"):
            return to_float(self._compiled_factors[name].evaluate(series, basis))

    def build_design(self, columns: FormulaColumns, fitted_basis: Basis) -> DesignMatrix:
        """Return the features, using the parameters in `fitted_basis` and deriving the others."""
        basis = {key: entry for key, entry in fitted_basis.items() if key in self._calls}
        values, encoder_state = {}, {}
        if _is_sum_of_names(self.text) and all(
            self.is_numeric_column(name, columns) and name not in fitted_basis
            for name in self._factor_sources
        ):  # the columns are the features, so none is copied
            names = list(self._factor_sources)
            ones = np.broadcast_to(1.0, len(columns[names[0]]))
            features, inputs = [ones, *map(columns.__getitem__, names)], [{name} for name in names]
            return DesignMatrix(features, ["constant", *names], [set(), *inputs], basis, 0)
        for name in self._factor_sources:
            values[name] = self.evaluate_factor(name, columns, basis)
            self._record_row_dependence(name, values[name], columns, basis, fitted_basis)
            if "levels" in fitted_basis.get(name, {}):
                fitted_levels = fitted_basis[name]["levels"]
                recoded, levels = _align_levels(values[name], fitted_levels)
                if not _is_numeric(values[name]) or len(levels) == len(fitted_levels):
                    values[name] = recoded
                    encoder_state[name] = Factor.Kind.CATEGORICAL, {"categories": levels}
        self._check_powers(values)
        row_count = len(columns[self.input_columns[0]])
        if design := self._multiply_numeric_factors(values, basis, row_count):
            return design
        rows = pd.DataFrame(index=range(row_count))
        with self._translate_errors(), np.errstate(all="ignore"):
            matrix: Any = formulaic.model_matrix(
                self._terms,
                rows,
                context=values,
                output="sparse",
                na_action="ignore",
                encoder_state=encoder_state,
            )
        spec = matrix.model_spec
        for name, (_, state) in spec.encoder_state.items():
            if "categories" in state:
                basis[name] = _build_coding_entry(name, state, fitted_basis)
        inputs = [
            set().union(*(self.factor_inputs.get(factor.expr, ()) for factor in term.factors))
            for term, _, names in spec.structure
            for _ in names
        ]
        matrix = sparse.csc_array(matrix.__wrapped__, dtype=float)
        names = ["constant" if name == "Intercept" else name for name in spec.column_names]
        return DesignMatrix(matrix, names, inputs, basis, spec.column_indices.get("Intercept"))

    def _multiply_numeric_factors(
        self, values: Mapping[str, Operand], basis: Basis, row_count: int
    ) -> DesignMatrix | None:
        """Return the design if each term is a product of numeric columns; formulaic is slow."""
        terms = [[factor.expr for factor in term.factors] for term in self._terms]
        factors = {
            name: np.asarray(value)
            for name, value in values.items()
            if type(value) in (np.ndarray, pd.Series)
            and value.dtype == float
            and value.shape == (row_count,)
        }
        if not all(term == ["1"] or factors.keys() >= {*term} for term in terms):
            return None
        factors["1"] = np.broadcast_to(1.0, row_count)
        with np.errstate(all="ignore"):
            columns = [reduce(np.multiply, map(factors.__getitem__, term)) for term in terms]
        names = ["constant" if term == ["1"] else ":".join(term) for term in terms]
        inputs = [set().union(*(self.factor_inputs.get(name, ()) for name in t)) for t in terms]
        constant_index = terms.index(["1"]) if ["1"] in terms else None
        return DesignMatrix(columns, names, inputs, basis, constant_index)

    def _record_row_dependence(
        self, name: str, value: Operand, columns: FormulaColumns, basis: Basis, fitted_basis: Basis
    ) -> None:
        """Tie a factor that reads other rows, such as `x.rank()`, to the rows that it was given."""
        key, inputs = _format_rows_key(name), sorted(self.factor_inputs[name])
        if key not in fitted_basis and self._is_rowwise(name, value, columns, basis):
            return
        cells = repr([columns[column].tolist() for column in inputs])
        basis[key] = {"sha256": hashlib.sha256(cells.encode()).hexdigest()}
        if fitted_basis.get(key, basis[key]) != basis[key]:
            raise _make_row_dependence_error(name)

    def _is_rowwise(self, name: str, value: Operand, columns: FormulaColumns, basis: Basis) -> bool:
        """Return whether a factor keeps its `value` on a subset of the rows, in reverse order."""
        row_count = len(columns[self.input_columns[0]])
        if self._compiled_factors[name].is_elementwise or row_count < 2:
            return True
        rows = np.linspace(row_count - 1, 1, min(row_count - 1, _PROBE_ROW_COUNT)).astype(int)
        subset = {column: columns[column][rows] for column in self.factor_inputs[name]}
        try:
            actual = _to_cells(self.evaluate_factor(name, subset, dict(basis)))
        except InputError:
            return False
        expected = _to_cells(value)
        expected = expected[rows] if expected.shape[:1] == (row_count,) else expected
        if actual.shape != expected.shape:
            return False
        if actual.dtype.kind == expected.dtype.kind == "f":
            return np.allclose(actual, expected, rtol=1e-9, atol=1e-12, equal_nan=True)
        return bool((actual.astype(str) == expected.astype(str)).all())

    def _check_powers(self, values: Mapping[str, Operand]) -> None:
        """Reject `x**2`, `x^2`, `x:x` and `x*x`, which formula syntax reduces to `x`."""
        for name, power in _find_repeated_factors(self.text):
            value = values.get(name)
            if _is_numeric(value) and not np.isin(np.asarray(value), (0, 1)).all():
                source = self._factor_sources[name].strip("`")
                raise InputError(
                    f"The formula {self.text!r} multiplies {name} by itself, but outside I() the "
                    f"operators **, ^, * and : form interactions, which reduce that to {name}. "
                    f"Put the power inside I(), as in I({source}**{power})."
                )

    @contextmanager
    def _translate_errors(self, factor: str | None = None) -> Generator[None]:
        """Convert any failure of the formula to an `InputError` with a remedy."""
        try:
            yield
        except InputError:
            raise
        except RecursionError:
            raise InputError(
                "The formula has a factor with too many terms. Write the features as a dict of "
                "named expressions instead."
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # a formula is the user's code, and can raise anything
            # formulaic appends the formula, with terminal color codes, after a blank line.
            cause, remedy = str(error).split("\n\n")[0], self._remedy
            if "extend beyond" in cause:
                cause = "some values are outside the spline's bounds, given or fitted."
                remedy = "Give it a lower_bound and an upper_bound that cover every model, and fit."
            elif "not among the provided levels" in cause:
                remedy = "Correct the base or, in every model's formula, list all in levels=[...]."
            elif isinstance(error, FormulaicError) and ("**" in self.text or "^" in self.text):
                remedy += " Put a power inside I(), as in I((x + 1)**0.5)."
            elif not isinstance(error, FormulaicError):
                cause = f"{type(error).__name__}: {cause}."
            location = "" if factor is None else f" at {factor}"
            raise InputError(
                f"The formula {self.text!r} fails{location}: {cause} {remedy}"
            ) from None


def derive_common_basis(
    formulas: Sequence[tuple[Formula, FormulaColumns]], bases: Sequence[Basis], fixed_basis: Basis
) -> Basis:
    """Return the basis of the concatenated rows of `formulas`, whose separate bases are `bases`.

    The entries of `fixed_basis` are kept.
    """
    basis = dict(fixed_basis)
    for name in dict.fromkeys(name for formula, _ in formulas for name in formula.factor_inputs):
        matching = [(formula, rows) for formula, rows in formulas if name in formula.factor_inputs]
        formula, rows_key = matching[0][0], _format_rows_key(name)
        if len({repr(separate[rows_key]) for separate in bases if rows_key in separate}) > 1:
            raise _make_row_dependence_error(name)
        level_lists = [
            separate[name]["levels"] for separate in bases if "levels" in separate.get(name, {})
        ]
        if any(
            "levels" not in separate[key]
            for separate in bases
            for key in separate.keys() & formula.list_calls(name)
        ):
            inputs = formula.factor_inputs[name]
            columns = {key: np.concatenate([rows[key] for _, rows in matching]) for key in inputs}
            formula.evaluate_factor(name, columns, basis)
        if level_lists and name not in basis:
            levels = reduce(merge_levels, level_lists)
            is_shared = all(other == levels for other in level_lists)
            basis[name] = {"levels": levels if is_shared else sort_labels(levels)}
    return basis


def _is_sum_of_names(text: str) -> bool:
    return text.isascii() and all(name.strip().isidentifier() for name in text.split("+"))


def _parse_terms(text: str) -> object:
    """Parse a formula. A sum of names, the usual case, avoids formulaic's slow general parser."""
    if not _is_sum_of_names(text):
        return formulaic.Formula.from_spec(text)
    names = [name.strip() for name in text.split("+")]
    factors = [Factor("1", eval_method="literal")]
    factors += [Factor(name, eval_method="lookup") for name in dict.fromkeys(names)]
    return formulaic.SimpleFormula([Term([factor]) for factor in factors])


def _format_rows_key(name: str) -> str:
    """Return the key in a basis of the rows that the factor `name` reads."""
    return f"the rows of {name}"


def _make_row_dependence_error(name: str) -> InputError:
    return InputError(
        f"The formula's {name} depends on all the rows at once, so its coefficient has no meaning "
        "on other rows. Compute it beforehand, or write it as a function of one row, and fit again."
    )


def _to_cells(value: Operand) -> Array:
    """Return a factor's value as an array, with a column for each entry if it is a mapping."""
    if isinstance(value, Mapping):
        return np.column_stack([np.asarray(column) for column in value.values()])
    return np.asarray(value)


def _is_numeric(value: Operand) -> bool:
    """Return whether a factor is a column of numbers that is not marked as categorical."""
    return get_dtype_kind(value) == "f" and not _is_categorical(value)


def _is_categorical(value: Operand) -> bool:
    """Return whether formulaic has marked a factor as categorical."""
    metadata = getattr(value, "__formulaic_metadata__", None)
    return metadata is not None and metadata.kind is Factor.Kind.CATEGORICAL


def _align_levels(value: Operand, fitted_levels: list[Label]) -> tuple[Operand, list[Label]]:
    """Return a factor recoded to the fitted levels, and those levels followed by any new ones.

    Levels match as labels do, since a column is numeric in a model that lacks its one text label.
    """
    codes, observed_levels = pd.factorize(np.asarray(value), sort=True, use_na_sentinel=False)
    levels = merge_levels(fitted_levels, observed_levels.tolist())
    indices = Labels(levels).find_indices(observed_levels.tolist())
    recoded = pd.Series(np.fromiter(levels, object)[indices[codes]], dtype=object)
    if _is_categorical(value):
        return FactorValues(recoded, metadata=value.__formulaic_metadata__), levels
    return recoded, levels


def _build_coding_entry(
    name: str, encoder_state: dict[str, Any], fitted_basis: Basis
) -> dict[str, object]:
    """Return a factor's entry in the basis, unless new levels have changed the fitted coding."""
    levels = [
        level.item() if isinstance(level, np.generic) else level
        for level in encoder_state["categories"]
    ]
    fitted_count = len(fitted_basis.get(name, {}).get("levels", levels))
    contrasts = encoder_state["contrasts"].contrasts
    if type(contrasts) is TreatmentContrasts:
        base = contrasts.base if contrasts.base in levels else levels[0]
        return {"levels": levels, "base": levels[levels.index(base)]}
    if len(levels) > fitted_count:
        raise InputError(
            f"{name} has the level {levels[fitted_count]!r}, which was not fitted, and these "
            "contrasts would change the meaning of every coefficient. Fit with the default "
            "treatment contrasts, and give the new level a coefficient in theta."
        )
    return {"levels": levels}


def _find_repeated_factors(text: str) -> Iterator[tuple[str, str]]:
    """Yield each factor whose product with itself formula syntax discards, with the exponent."""
    pending: list[Any] = [DefaultFormulaParser().get_ast(text)] if {*"*^:"} & {*text} else []
    while pending:
        if not isinstance(node := pending.pop(), ASTNode):
            continue
        operands = list(node.args)
        pending += operands
        if node.operator.symbol not in ("**", "^", "*", ":"):
            continue
        left, right = (_list_terms(operand) for operand in operands)
        if node.operator.symbol in ("*", ":"):
            if len(left) == 1 or len(right) == 1:  # (a + b):(a + b) asks for the interactions
                repeated = set().union(*left) & set().union(*right)
                yield from ((name, "2") for name in sorted(repeated))
        elif right != {frozenset("1")} and _list_terms(node) == left:
            yield from ((name, str(operands[1])) for name in sorted(set().union(*left)))


def _list_terms(node: Any) -> set[frozenset[str]]:
    """Return the factor names of each term, where a constant factor stands only alone."""
    terms = [frozenset(factor.expr for factor in term.factors) for term in node.to_terms()]
    return {term - {"1"} or term for term in terms}
