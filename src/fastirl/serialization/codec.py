"""Conversion of definitions to JSON and numeric arrays, and back. docs/saving.md lists the tags.

A value with no JSON type is a tagged object: its key "$" names its kind.
"""

import datetime
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from fastirl.data.definition import restore_ragged_array
from fastirl.data.ragged import RaggedArray
from fastirl.serialization.archive import check_load_memory
from fastirl.serialization.registry import get_saved_class, get_saved_name
from fastirl.utils.arrays import Array
from fastirl.utils.exceptions import InputError
from fastirl.utils.labels import Labels
from fastirl.utils.serializable import Serializable
from fastirl.utils.typing import Label

type Json = bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None


class _TextCodec[Value](NamedTuple):
    """The conversion to and from text of a scalar that JSON cannot represent."""

    value_type: type[Value]
    format_value: Callable[[Value], str]
    parse_text: Callable[[str], Value]


# The first match is used for encoding, so a subclass precedes its base class.
_TEXT_CODECS: frozendict[str, _TextCodec] = frozendict(
    timestamp=_TextCodec(pd.Timestamp, methodcaller("isoformat"), pd.Timestamp),
    datetime=_TextCodec(datetime.datetime, str, datetime.datetime.fromisoformat),
    date=_TextCodec(datetime.date, str, datetime.date.fromisoformat),
    decimal=_TextCodec(Decimal, str, Decimal),
    bytes=_TextCodec(bytes, bytes.hex, bytes.fromhex),
    float=_TextCodec(float, str, float),
)
_JSON_TYPES = frozenset({type(None), bool, int, str})


class Encoder:
    """Converts values to JSON, and collects the `arrays` and `functions` that they contain."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.functions: dict[str, object] = {}
        self._shared_objects: dict[int, tuple[int, object]] = {}

    def encode(self, value: object, key: str) -> Json:
        """Return `value` as JSON. `key` names it in errors and, if callable, in `functions`."""
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, str):  # a subclass, such as FeatureName, is saved as its text
            return str(value)
        if value is None or type(value) is bool or type(value) is int:
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, list):
            return [self.encode(item, key) for item in value]
        if isinstance(value, tuple):
            return {"$": "tuple", "items": self.encode(list(value), key)}
        if isinstance(value, range):
            return {"$": "range", "items": [value.start, value.stop, value.step]}
        if isinstance(value, np.ndarray):
            return self._encode_array(value)
        if sparse.issparse(value):
            entries = sparse.coo_array(value)
            fields = {"rows": entries.row, "columns": entries.col, "values": entries.data}
            return self._encode_tagged("sparse", shape=list(entries.shape or ()), **fields)
        if isinstance(value, Mapping):
            if all(type(name) is str and name != "$" for name in value):
                return self.encode_fields(value)
            return {"$": "map", "items": self.encode([list(pair) for pair in value.items()], key)}
        if isinstance(value, pd.DataFrame):
            columns = [column.to_numpy() for _, column in value.items()]
            return self._encode_tagged("table", names=list(value.columns), columns=columns)
        if isinstance(value, Labels | RaggedArray | Serializable):
            return self._encode_shared(value)
        if callable(value):
            return {"$": "function", "name": self._register_function(value, key)}
        for kind, codec in _TEXT_CODECS.items():
            if isinstance(value, codec.value_type):
                return {"$": kind, "text": codec.format_value(value)}
        raise InputError(f"{key} holds a {type(value).__name__}, which cannot be saved.")

    def encode_fields(self, fields: Mapping[str, object]) -> dict[str, Json]:
        """Return `fields` as a JSON object with the same keys."""
        return {name: self.encode(value, name) for name, value in fields.items()}

    def _encode_tagged(self, kind: str, /, **fields: object) -> Json:
        return {"$": kind, **self.encode_fields(fields)}

    def _encode_shared(self, value: Labels | RaggedArray | Serializable) -> Json:
        """Encode an object once and refer to it afterwards, so that loading preserves identity."""
        if id(value) in self._shared_objects:
            return {"$": "same", "id": self._shared_objects[id(value)][0]}
        object_id = len(self._shared_objects)
        # The reference keeps `value` alive, so that its id is not reused.
        self._shared_objects[id(value)] = object_id, value
        if isinstance(value, Labels):
            items = value.values
            packed = items if isinstance(items, range) else _pack_integer_labels(items)
            items = self._encode_labels(items) if packed is None else self.encode(packed, "labels")
            return {"$": "labels", "id": object_id, "items": items}
        if isinstance(value, RaggedArray):
            fields = {"entries": value.entries, "lengths": value.lengths, "labels": value.labels}
            return self._encode_tagged("sequences", id=object_id, **fields)
        return self._encode_tagged(
            "object", id=object_id, name=get_saved_name(value), definition=value.definition()
        )

    def _encode_array(self, array: Array) -> Json:
        if array.dtype.kind not in "biuf":
            flat = array.ravel()
            items = self._encode_labels(
                pd.Series(flat).tolist() if flat.dtype.kind in "mM" else flat
            )
            return {"$": "objects", "shape": list(array.shape), "items": items}
        dtype = np.dtype(float) if array.dtype.itemsize > 8 else array.dtype
        storage_dtype = dtype
        if dtype.kind in "iu" and array.size and array.min() >= 0:
            storage_dtype = np.min_scalar_type(array.max())
        self.arrays.append(array.astype(storage_dtype, copy=False))
        return {"$": "array", "position": len(self.arrays) - 1, "type": dtype.name}

    def _encode_labels(self, labels: Iterable[Label]) -> list[Json]:
        return [
            label if type(label) is str or type(label) is int else self._encode_label(label)
            for label in labels
        ]

    def _encode_label(self, label: Label) -> Json:
        """Encode a label of a user's class as its text, by which labels match."""
        if isinstance(label, np.generic):
            return self._encode_label(label.item())
        if label is pd.NA or label is pd.NaT:
            return None
        if type(label) is tuple:
            components = self._encode_labels(label)
            has_text_component = any(
                isinstance(component, str) and not isinstance(original, str)
                for component, original in zip(components, label, strict=True)
            )
            return str(label) if has_text_component else {"$": "tuple", "items": components}
        is_supported = type(label) in _JSON_TYPES or any(
            type(label) is codec.value_type for codec in _TEXT_CODECS.values()
        )
        return self.encode(label, "A label") if is_supported else str(label)

    def _register_function(self, function: object, key: str) -> str:
        """Return the name of `function`: `key`, with a suffix if another function has that name."""
        name, count = key, 1
        while self.functions.setdefault(name, function) != function:
            count += 1
            name = f"{key}_{count}"
        return name


@dataclass
class Decoder:
    """Converts the output of an `Encoder` back to values. The input is untrusted."""

    arrays: Sequence[Array]
    functions: Mapping[str, object] = field(default_factory=dict)
    _shared_objects: dict[int, object] = field(default_factory=dict)

    def decode(self, value: Json) -> Any:
        """Return the value that `value` encodes; its type is determined by the file."""
        if isinstance(value, list):
            return [self.decode(item) if isinstance(item, list | dict) else item for item in value]
        if not isinstance(value, dict):
            return value
        fields = {name: self.decode(item) for name, item in value.items()}
        match fields:
            case {"$": "tuple", "items": list(items)}:
                return tuple(items)
            case {"$": "range", "items": [start, stop, step]}:
                _check_row_memory(len(range(start, stop, step)))
                return range(start, stop, step)
            case {"$": "map", "items": list(items)}:
                return dict(items)
            case {"$": "labels", "items": items}:
                if isinstance(items, np.ndarray):
                    items = map(tuple, items.tolist()) if items.ndim == 2 else items.tolist()
                return self._shared_objects.setdefault(fields["id"], Labels(items))
            case {"$": "array", "position": int(index), "type": str(name)}:
                if np.dtype(name).kind not in "biuf":
                    raise ValueError(f"an array has type {name}")
                return self.arrays[index].astype(name, order="C", casting="same_kind", copy=False)
            case {"$": "objects", "shape": list(shape), "items": list(items)}:
                return np.fromiter(items, object, len(items)).reshape(shape)
            case {"$": "sparse", "shape": [height, width], "rows": rows, "columns": columns}:
                _check_row_memory(max(height, width))
                if rows.dtype.kind not in "iu" or columns.dtype.kind not in "iu":
                    raise ValueError("a sparse matrix has non-integer indices")
                # The COO constructor checks that its indices lie within its shape.
                return sparse.coo_array((fields["values"], (rows, columns)), (height, width))
            case {"$": "sequences", "entries": entries, "lengths": lengths, "labels": labels}:
                return self._shared_objects.setdefault(
                    fields["id"], restore_ragged_array(entries, lengths, labels)
                )
            case {"$": "table", "names": list(names), "columns": list(columns)}:
                return pd.DataFrame(dict(zip(names, columns, strict=True))).infer_objects()
            case {"$": "object", "name": str(name), "definition": dict(definition)}:
                cls = get_saved_class(name)
                return self._shared_objects.setdefault(
                    fields["id"], cls.from_definition(definition)
                )
            case {"$": "same", "id": int(object_id)}:
                return self._shared_objects[object_id]
            case {"$": "function", "name": str(name)}:
                return self.functions[name]
            case {"$": str(kind), "text": str(text)}:
                return _TEXT_CODECS[kind].parse_text(text)
            case {"$": kind}:
                raise ValueError(f"a value of kind {kind!r} is not supported")
        return fields


def _pack_integer_labels(labels: Sequence[Label]) -> Array | None:
    """Return labels as one array if all are integers, or equal-length tuples of integers."""
    components, shape = labels, (len(labels),)
    tuples = [label for label in labels if type(label) is tuple]
    if len(tuples) == len(labels) and len(set(map(len, tuples))) == 1:
        components, shape = list(chain.from_iterable(tuples)), (len(labels), -1)
    integers = [component for component in components if type(component) is int]
    if not integers or len(integers) < len(components) or max(map(abs, integers)) >= 2**63:
        return None
    return np.array(integers, np.int64).reshape(shape)


def _check_row_memory(row_count: int) -> None:
    """Check memory for `row_count` rows, since a small file can declare any number."""
    check_load_memory(8 * row_count, "This saved model")
