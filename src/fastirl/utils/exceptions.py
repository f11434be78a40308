"""The exceptions and warnings of fastirl."""

from collections.abc import Generator
from contextlib import contextmanager


class InputError(ValueError):
    """The input is invalid, or impossible under the model.

    The message names the location, the cause and the remedy.
    """


class UnusedAttributeError(InputError):
    """A change names the attribute `name`, which the reward does not read.

    It is no error in a pool or a mixture that has another model that reads it.
    """

    def __init__(self, message: str, name: object = None) -> None:
        super().__init__(message)
        self.name = name


class FitError(RuntimeError):
    """The solver terminated without an estimate."""


class FitWarning(UserWarning):
    """A fit was returned, but its coefficients are unreliable; the message gives the cause."""


@contextmanager
def prefix_errors(name: str) -> Generator[None]:
    """Prefix any `InputError` or `FitError` raised in the block with the source `name`."""
    try:
        yield
    except (InputError, FitError) as error:
        if not name:
            raise
        raise type(error)(f"With {name}: {error}") from None
