"""Translation of the Python arguments in the library's messages to command-line options."""

import re

import click

# Matches a quoted label, which stays unchanged, or a Python argument: gaps="split", origin=,
# `steps`, or a parameter name at the start of the message.
_ARGUMENT_PATTERN = re.compile(
    r"""(?<!\w)'[^']*'
    | `(?P<bare>[a-z_]+)`
    | ^(?P<first>[a-z]+(?=\ (?:must|names|needs|lacks|sums)\b)|[a-z]+_[a-z]+(?=\ ))
    | `?\b(?P<name>[a-z_]+)=(?!\.\.\.)(?P<value>"[^"]*"|'[^']*'|\[[^]]*]|\w+)?`?""",
    re.VERBOSE,
)
_LIST_ITEM_PATTERN = re.compile(r""""[^"]*"|'[^']*'|[^\s,]+""")
# Remedies that are calls in Python, and their equivalents on the command line.
_CALL_TRANSLATIONS = frozendict(
    {
        "a fit to `Demonstrations.from_policy(model, guess)`": "a model and --theta",
        "with Demonstrations.from_table": "from a single file",
        "Use Demonstrations.from_parts": "Fit the parts with --transitions",
        "`Fit.save`": "`fastirl fit --save`",
    }
)


def translate_message(message: str, context: click.Context) -> str:
    """Return `message` with each argument spelled as the running command's option.

    An argument that only `fastirl fit` has, such as one that defines a saved model, is spelled as
    an option of that command.
    """
    group = context.find_root().command
    options = _get_options(context.command)
    fit_options = _get_options(group.commands["fit"]) if isinstance(group, click.Group) else {}
    if context.params.get("links") or context.params.get("turns"):
        options["features"] = options["use"]

    if "select" in options and "`links`" in message and "select" in message.casefold():
        options["links"] = options["select"]

    def translate_argument(match: re.Match[str]) -> str:
        name, value = match["bare"] or match["first"] or match["name"], match["value"] or ""
        if name in options:
            return _format_option(options[name], value)
        if name in fit_options:
            return f"`fastirl fit {_format_option(fit_options[name], value)}`"
        return match[0]

    message = _ARGUMENT_PATTERN.sub(translate_argument, message)
    for call, equivalent in _CALL_TRANSLATIONS.items():
        message = message.replace(call, equivalent)
    return message


def _get_options(command: click.Command) -> dict[str | None, click.Option]:
    """Return the options of `command`, by parameter name."""
    return {
        parameter.name: parameter
        for parameter in command.params
        if isinstance(parameter, click.Option)
    }


def _format_option(option: click.Option, value: str) -> str:
    """Return the command-line spelling of a Python literal `value` for `option`."""
    flag = option.opts[0]
    if option.is_flag and value == "False":
        return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
    if value in ("", "True"):
        return flag
    items = (_LIST_ITEM_PATTERN.findall(value[1:-1]) or ["''"]) if value[0] == "[" else [value]
    return " ".join(f"{flag} {re.sub(r'''^["']([\w.,-]+)["']$''', r'\1', item)}" for item in items)
