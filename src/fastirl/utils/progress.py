"""Progress bars for long computations."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

lazy from tqdm import tqdm

PROGRESS_DELAY_SECONDS = 2.0
_enclosing_setting: ContextVar[bool | None] = ContextVar("progress", default=None)


@contextmanager
def track_progress(
    progress: bool | None,
    description: str,
    unit: str,
    total: int | None = None,
    *,
    delay: float = 0.0,
) -> Generator[Callable[[], None]]:
    """Yield a function to call after each unit of work.

    With `progress=None` a bar appears only on a terminal, after `PROGRESS_DELAY_SECONDS`. With
    `progress=True` it appears after `delay` seconds.
    """
    start_time, completed_count, bar = time.monotonic(), 0, None
    is_enabled = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress

    def advance_progress() -> None:
        nonlocal completed_count, bar
        completed_count += 1
        if bar is not None:
            bar.update()
        elif is_enabled and time.monotonic() - start_time >= (
            delay if progress else PROGRESS_DELAY_SECONDS
        ):
            bar = tqdm(
                desc=description,
                unit=unit,
                total=total,
                initial=completed_count,
                leave=False,
            )

    previous_setting = _enclosing_setting.get()
    _enclosing_setting.set(progress)
    try:
        yield advance_progress
    finally:
        _enclosing_setting.set(previous_setting)
        if bar is not None:
            bar.close()


def track_subtask(
    description: str, unit: str, total: int
) -> AbstractContextManager[Callable[[], None]]:
    """Track part of a computation, with the `progress` of the enclosing one, if it is slow."""
    progress = _enclosing_setting.get()
    return track_progress(progress, description, unit, total, delay=PROGRESS_DELAY_SECONDS)
