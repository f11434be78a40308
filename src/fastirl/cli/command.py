"""The base class of all commands: help sections, error reporting and exit codes."""

import atexit
import gc
import os
import sys
import warnings
from typing import NoReturn, override

import click

from fastirl.cli.messages import translate_message
from fastirl.cli.paths import check_output_paths
from fastirl.utils.exceptions import FitError, FitWarning, InputError

_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141


class SectionOption(click.Option):
    """An option that `--help` lists under a heading."""

    section = "Options"


class FastirlCommand(click.Command):
    """A command that validates its output paths first, and reports errors without a traceback."""

    @override
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                heading = parameter.section if isinstance(parameter, SectionOption) else "Options"
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)

    @override
    def invoke(self, ctx: click.Context) -> None:
        previous_hook, sys.unraisablehook = sys.unraisablehook, _handle_unraisable
        # Full collections during imports and at exit scan only live objects of the libraries.
        previous_thresholds = gc.get_threshold()
        gc.set_threshold(*previous_thresholds[:2], 100)
        atexit.register(gc.freeze)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", FitWarning)
                warnings.showwarning = _show_warning  # ty: ignore[invalid-assignment]
                check_output_paths(ctx)
                super().invoke(ctx)
                sys.stdout.flush()
        except click.ClickException:
            raise
        except BrokenPipeError:
            # The interpreter flushes stdout again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_EXIT_BROKEN_PIPE)
        except (Exception, KeyboardInterrupt) as error:
            if os.environ.get("FASTIRL_TRACEBACK"):
                raise
            _exit_with_error(ctx, error)
        finally:
            sys.unraisablehook = previous_hook
            gc.set_threshold(*previous_thresholds)


def print_message(severity: str, message: object) -> None:
    """Print `message` to stderr, with Python arguments rewritten as command-line options."""
    click.echo(
        f"{severity}: {translate_message(str(message), click.get_current_context())}", err=True
    )


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_message("Warning", message)


def _exit_with_error(ctx: click.Context, error: BaseException) -> NoReturn:
    """Report `error` and exit: 2 for invalid input, 130 for an interrupt, otherwise 1."""
    if _is_interrupt(error):
        click.echo("Interrupted.", err=True)
        ctx.exit(_EXIT_INTERRUPTED)
    if isinstance(error, InputError | FitError | ImportError | TimeoutError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = f"Out of memory. {error}".strip()
    elif isinstance(error, OSError):
        message = f"{error.filename or 'The output'} cannot be used: {error.strerror or error}."
    else:
        message = (
            f"This is a fault in fastirl ({type(error).__name__}: {error}). To report it, run the "
            "command again with FASTIRL_TRACEBACK=1."
        )
    print_message("Error", message)
    ctx.exit(2 if isinstance(error, InputError | ImportError) else 1)


def _is_interrupt(error: BaseException | None) -> bool:
    """Search the exception chain, as compiled code and imports wrap `KeyboardInterrupt`."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def _handle_unraisable(event: sys.UnraisableHookArgs) -> None:
    """Exit on a `KeyboardInterrupt` in a callback (as from Numba), which Python would discard."""
    if _is_interrupt(event.exc_value):
        os.write(2, b"Interrupted.\n")
        os._exit(_EXIT_INTERRUPTED)
    sys.__unraisablehook__(event)
