"""Path types of the options, and the check that no output overwrites an input."""

import os

import click

from fastirl.utils.exceptions import InputError

INPUT_FILE = click.Path(exists=True, dir_okay=False)
INPUT_FILE_OR_DIRECTORY = click.Path(exists=True)
OUTPUT_FILE = click.Path(readable=False)


def check_output_paths(ctx: click.Context) -> None:
    """Raise `InputError` if an output path is not writable, or aliases another argument's file."""
    inputs = [
        path
        for path_type in (INPUT_FILE, INPUT_FILE_OR_DIRECTORY)
        for _, path in _collect_paths(ctx, path_type)
    ]
    for directory, _, names in (entry for path in inputs.copy() for entry in os.walk(path)):
        inputs += [os.path.join(directory, name) for name in names]
    reserved = [(path, f"the input {path}") for path in inputs]
    for flag, path in _collect_paths(ctx, OUTPUT_FILE):
        # Resolve as `open_atomic` does: `missing/../x` is `x`, although the OS cannot open it.
        target = os.path.realpath(os.path.expanduser(path))
        for other, description in reserved:
            if _is_same_file(target, other):
                raise InputError(
                    f"{flag} {path} would overwrite {description}. Choose another name."
                )
        directory = os.path.dirname(target)
        if path.endswith(os.sep) or (os.path.exists(target) and not os.path.isfile(target)):
            raise InputError(f"{flag} {path} is a directory or a device. Give the name of a file.")
        if not os.path.isdir(directory):
            raise InputError(
                f"There is no directory {directory} for {flag} {path}. Create it first."
            )
        if not os.access(target if os.path.exists(target) else directory, os.W_OK):
            raise InputError(f"{flag} {path} is write-protected. Choose another path.")
        reserved.append((target, f"the file of {flag}"))


def _collect_paths(ctx: click.Context, path_type: click.Path) -> list[tuple[str, str]]:
    """Return (flag, path) for each value of the parameters of type `path_type`."""
    values = [
        (parameter, ctx.params[parameter.name or ""])
        for parameter in ctx.command.params
        if parameter.type is path_type
    ]
    return [
        (parameter.opts[0], path)
        for parameter, value in values
        if value is not None
        for path in (value if isinstance(value, tuple) else [value])
    ]


def _is_same_file(a: str, b: str) -> bool:
    return os.path.samefile(a, b) if os.path.exists(a) and os.path.exists(b) else a == b
