"""A formula has the fitted meaning on other rows, or is rejected there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastirl import InputError, Pooled, Tabular
from fastirl.formulas.design_matrix import Formula

COLUMNS = {"x": np.array([3.0, 1, 4, 9, 5, 2]), "kind": np.array([*"abcabc"], object)}


def evaluate_on_rows(text, columns):
    formula = Formula(text, list(COLUMNS))
    fitted = formula.build_design(COLUMNS, {})
    values = formula.build_design(columns, fitted.basis).select_features(fitted.names)
    return fitted.matrix.toarray(), values


@pytest.mark.parametrize(
    "text", ["I(x / len(x))", "I(x / x.count())", "kind:np.log(x)", "bs(x, df=4)", "poly(x, 2)"]
)
def test_subset_of_rows_keeps_fitted_values(text):
    expected, values = evaluate_on_rows(text, {key: cells[2:4] for key, cells in COLUMNS.items()})
    assert_allclose(values, expected[2:4])


@pytest.mark.parametrize(
    "text", ["I(x.rank())", "I(x.cumsum())", "I(x / x.size)", "I(x - x.iloc[0])", "C(x.rank() > 3)"]
)
def test_factor_that_reads_other_rows_is_rejected_on_new_rows(text):
    assert_allclose(*evaluate_on_rows(text, COLUMNS))
    with pytest.raises(InputError, match="depends on all the rows"):
        evaluate_on_rows(text, {key: cells[2:] for key, cells in COLUMNS.items()})


def test_pool_rejects_ranks_of_different_states():
    models = [
        Tabular.from_rule(
            f"(state + action) % {count}", "action:I(state.rank())", actions=2, start=0, horizon=5
        )
        for count in (3, 4)
    ]
    with pytest.raises(InputError, match="depends on all the rows"):
        Pooled(models)


def test_new_category_is_rejected_with_its_row():
    with pytest.raises(InputError, match=r"row 1, .*kind\[T.d\]"):
        evaluate_on_rows("kind", {"kind": np.array(["a", "d"], object)})
