"""Types of the values that users pass. `utils.arrays` has the array types."""

import os
from collections.abc import Hashable, Mapping

lazy import numpy as np
lazy import pandas as pd
lazy from narwhals.typing import IntoDataFrame
lazy from numpy.typing import ArrayLike

type FilePath = str | os.PathLike[str]
type Label = Hashable
"""The user's name for a state, an action, an episode, a link or a model."""
type Seed = int | np.random.Generator | None
type TableLike = FilePath | pd.DataFrame | IntoDataFrame | Mapping[str, ArrayLike]
"""A file, a pandas, Polars or Arrow data frame, or a dict of columns."""
type ThetaLike = ArrayLike | Mapping[str, float] | pd.Series
"""Coefficients in the order of the features, or by name."""
