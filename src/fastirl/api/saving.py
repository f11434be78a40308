"""`load`: reading a saved fit, and checking that it reproduces its log-likelihood."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from fastirl.api.result import Fit
from fastirl.serialization import fit_format
from fastirl.serialization.archive import read_archive, translate_corruption_errors
from fastirl.serialization.codec import Decoder
from fastirl.utils.exceptions import FitWarning, InputError
from fastirl.utils.typing import FilePath
lazy from fastirl.api.neural.result import restore_neural_fit

_LOG_LIKELIHOOD_TOLERANCE = 1e-6


def load(path: FilePath, **functions: Callable[..., object]) -> Fit:
    """Read a fit that `Fit.save` wrote, without refitting or running code from the file.

    Parameters
    ----------
    path : str or path
    **functions
        A file holds no code, so a model that was built from your functions needs them again,
        under the same names: `load(path, step=step, features=features)`. One from Gymnasium
        needs `env` in place of `step`. A fit from `fastirl.neural` needs a `network` of the same
        shape.

    Returns
    -------
    Fit
        With the saved coefficients, covariance and log-likelihood; a `NeuralFit` if one was saved.

    Raises
    ------
    InputError
        If the file is not a saved fit, is corrupt, or has a newer format version.
    """
    document, arrays = read_archive(path)
    with translate_corruption_errors(path):
        function_names = fit_format.get_function_names(document)
    is_valid = all(callable(value) or name.startswith("env") for name, value in functions.items())
    if set(function_names) != set(functions) or not is_valid:
        arguments = "".join(f", {name}=..." for name in function_names)
        expected = (
            f"your functions {', '.join(function_names)}" if function_names else "no functions"
        )
        raise InputError(
            f"The model in {path} was built from {expected}. Call load(path{arguments})."
        )
    alternative_cause = ", or its functions are not those given" if functions else ""
    with translate_corruption_errors(path, alternative_cause):
        fit, log_likelihood = _restore_contents(Decoder(arrays, functions).decode(document))
    tolerance = _LOG_LIKELIHOOD_TOLERANCE
    if not math.isclose(log_likelihood, fit.log_likelihood, rel_tol=tolerance, abs_tol=tolerance):
        mismatch = (
            f"The log-likelihood saved in {path} is {fit.log_likelihood:.9g}, but its model and "
            f"data now give {log_likelihood:.9g}."
        )
        if functions:
            raise InputError(f"{mismatch} Pass the same functions that were used for fitting.")
        warnings.warn(
            f"{mismatch} The file was altered, or fastirl {document.get('written_by')} computed it "
            "differently. The saved results are shown; fit again to update them.",
            FitWarning,
            stacklevel=2,
        )
    return fit


def _restore_contents(contents: dict[str, object]) -> tuple[Any, float]:
    """Return a `Fit` or a `NeuralFit`, as the file determines, and its recomputed likelihood."""
    if fit_format.is_neural_fit(contents):
        return restore_neural_fit(fit_format.decode_neural_fit(contents))
    return fit_format.restore_fit(contents, Fit)
