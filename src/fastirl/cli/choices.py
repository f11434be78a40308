"""The options of a static choice table, and the `Logit` model that they define."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from fastirl.cli import parsing
from fastirl.cli.options import declare_option, declare_section
from fastirl.utils.exceptions import InputError
lazy from fastirl.models.logit.model import Logit

LONG_TABLE_OPTIONS = (
    "formula case action chosen available weight weight_type cluster covariates where encoding "
    "decimal"
)
WIDE_TABLE_OPTIONS = f"{LONG_TABLE_OPTIONS} wide actions wide_column"


def _parse_wide_columns(texts: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the option `columns` of `Logit.from_wide_table`, from NAME:ACTION=EXPRESSION."""
    columns: dict[str, dict[str, str]] = {}
    for key, expression in parsing.parse_expressions(texts).items():
        name, _, action = key.partition(":")
        if not action:
            raise click.BadParameter(f"{key!r} is not NAME:ACTION, as in wait:car=0.")
        columns.setdefault(name.strip(), {})[action.strip()] = expression
    return columns


choice_options = declare_section(
    "Static choice, with --formula and --action",
    declare_option(
        "--case COLUMN ...",
        "The case, in which one action is chosen.",
        parser=parsing.parse_columns,
    ),
    declare_option(
        "--chosen COLUMN",
        "1 in the chosen row, or the chosen action; False for none.",
        parser=parsing.parse_optional_column,
    ),
    declare_option("--available COLUMN|CONDITION", "Which alternatives are available."),
    declare_option(
        "--wide-column NAME:ACTION=EXPRESSION ...",
        "With --wide: an attribute's column or value for one action.",
        parser=_parse_wide_columns,
    ),
)


def build_logit(path: str, options: Mapping[str, Any]) -> Logit:
    """Return the model of a choice table, given some of `WIDE_TABLE_OPTIONS`."""
    arguments = dict(options)
    if "formula" not in arguments or isinstance(arguments.get("action"), list):
        raise InputError(
            "A choice table needs --formula, such as 'C(mode) + time', and at most one --action. "
            "A saved fit never evaluates its own formula, so give the fitted one again."
        )
    if arguments.pop("wide", False):
        return Logit.from_wide_table(path, columns=arguments.pop("wide_column", None), **arguments)
    return Logit.from_table(path, **arguments)
