"""Implementations that fit a `BenchmarkProblem`, one module per library.

Each `prepare_*` function does the untimed setup and returns the `Fitter` that is timed. The peer
libraries build their input objects during setup; fastirl builds its own inside the timed call.
"""

from collections.abc import Callable

from numpy.typing import ArrayLike

Fitter = Callable[[], ArrayLike]
