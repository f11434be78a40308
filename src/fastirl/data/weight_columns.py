"""The column of a table that holds episode weights, and their type."""

from collections.abc import Sequence

from fastirl.data.weights import WEIGHT_COLUMNS, WeightType, validate_weight_type
from fastirl.io.headers import normalize_column_name
from fastirl.io.table import OptionalColumnName
from fastirl.utils.exceptions import InputError


def resolve_weight_column(
    source: str,
    column_names: Sequence[str],
    weight: OptionalColumnName,
    weight_type: str | None,
    *,
    used_columns: Sequence[object] = (),
) -> tuple[str | None, WeightType | None]:
    """Return the weight column, if any, and its type; None if the values decide the type.

    `weight` and `weight_type` are the caller's options. `used_columns` are those that the caller
    named for another purpose, such as the state: a column `weight` among them is not ambiguous.

    Examples
    --------
    >>> resolve_weight_column("panel.csv", ["state", "sampling_weight"], None, None)
    ('sampling_weight', 'sampling')
    >>> resolve_weight_column("panel.csv", ["state", "weight"], "weight", None)
    ('weight', None)
    """
    declared_type = None if weight_type is None else validate_weight_type(weight_type)
    if weight is None:
        used_keys = {normalize_column_name(str(name)) for name in used_columns}
        unused = {
            normalize_column_name(name): name
            for name in column_names
            if normalize_column_name(name) not in used_keys
        }
        weight = _find_default_column(source, unused)
    if weight is False:
        if declared_type is not None:
            raise InputError(
                f'weight_type="{declared_type}" is given, but no weights are read from {source}. '
                "Name their column with `weight`, or omit `weight_type`."
            )
        return None, None
    column = str(weight)
    column_types: dict[str, WeightType] = {
        normalize_column_name(name): kind for kind, name in WEIGHT_COLUMNS.items()
    }
    return column, declared_type or column_types.get(normalize_column_name(column))


def _find_default_column(source: str, columns_by_key: dict[str, str]) -> OptionalColumnName:
    """Return the one column whose name states its weight type, or False if there is none."""
    keys = map(normalize_column_name, WEIGHT_COLUMNS.values())
    typed = [columns_by_key[key] for key in keys if key in columns_by_key]
    if len(typed) > 1:
        raise InputError(
            f"In {source}, there are both the columns {typed[0]!r} and {typed[1]!r}, and an "
            f'episode has one weight. Pass weight="{typed[0]}" or weight="{typed[1]}".'
        )
    if (ambiguous := columns_by_key.get(normalize_column_name("weight"))) is not None:
        alternative = f' weight="{typed[0]}" to use that column,' if typed else ""
        raise InputError(
            f"In {source}, the column {ambiguous!r} is ambiguous: it may hold episode weights, or "
            f'a measurement such as a mass. Pass weight="weight" to weight episodes by it,'
            f"{alternative} or weight=False for no weights. Whole numbers are read as frequencies; "
            'for survey weights, add weight_type="sampling".'
        )
    return typed[0] if typed else False
