"""`map_in_threads`: result order and exception propagation."""

import numpy as np
import pytest

from fastirl.utils import threads


def test_map_in_threads_preserves_nested_order_and_propagates_errors(monkeypatch):
    monkeypatch.setenv("FASTIRL_THREADS", "3")
    table = threads.map_in_threads(
        lambda i: threads.map_in_threads(lambda j: 9 * i + j, range(9)), range(9)
    )
    assert np.array_equal(table, np.arange(81).reshape(9, 9))
    with pytest.raises(ZeroDivisionError):
        threads.map_in_threads(lambda i: 1 / (i - 50), range(99))
