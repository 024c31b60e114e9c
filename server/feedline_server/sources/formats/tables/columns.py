"""Turns Arrow's columns into flat arrays. Fingerprints hold these, so they must never change."""

from __future__ import annotations

import decimal
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import SpecError
from feedline.fields import Array, offsets_of
from feedline_server.sources.formats.tables.stored import (
    BYTES,
    DENSE,
    JAGGED,
    LIST,
    NESTED,
    NULL,
    PATH,
    TEXT,
    TEXTS,
    Form,
    Request,
)

_types = pa.types


class Flat(NamedTuple):
    """Some rows of one column."""

    form: Form
    values: Array
    faults: Array
    # Each row's length, or for the nested layouts its shape. None if it is dense.
    sizes: Array | None = None
    # For a declared list, whose items the rest describe: how many each row has.
    counts: Array | None = None


def leaves(
    name: str, array: Any, request: Request | None = None, is_top: bool = True
) -> Iterator[tuple[str, Any]]:
    """A column in the one layout for its type, and with a column for each member of a struct.

    Hugging Face's media give their bytes and their paths, unless they are in an undeclared list.
    """
    kind, is_list = array.type, request is not None and name in request.lists
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaves(name, _storage_of(array), request, is_top)
    elif _types.is_dictionary(kind):
        for own, values in leaves(name, array.dictionary, request, is_top):
            yield own, values.take(array.indices)
    elif _types.is_run_end_encoded(kind):
        yield from leaves(name, pc.run_end_decode(array), request, is_top)
    elif request and name in request.json:
        yield name, _as_json(array, is_list)
    elif _types.is_struct(kind):
        members = dict(zip((each.name for each in kind), array.flatten(), strict=True))
        if is_top and _is_media(kind):
            yield name, members.pop("bytes").cast(pa.large_binary())
            yield name + PATH, members.pop("path", pa.nulls(len(array))).cast(pa.large_string())
        for member, values in members.items():
            yield from leaves(f"{name}.{member}", values, request, is_top)
    elif _types.is_fixed_size_list(kind) and not is_list:
        for own, values in leaves(name, _items_of(array), None, False):
            yield (
                own,
                pa.FixedSizeListArray.from_arrays(values, kind.list_size, mask=array.is_null()),
            )
    elif _types.is_map(kind):
        pairs = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        yield from leaves(name, array.cast(pairs), None, False)
    elif hasattr(kind, "value_type"):
        offsets = pa.array(offsets_of(_lengths_of(array)))
        for own, values in leaves(name, array.flatten(), None, is_list):
            yield own, pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())
    elif "string" in str(kind) or "binary" in str(kind):
        yield name, array.cast(pa.large_string() if "string" in str(kind) else pa.large_binary())
    else:
        yield name, array.cast(pa.float64()) if _types.is_decimal(kind) else array


def _is_media(kind: Any) -> bool:
    members = {each.name: each.type for each in kind}
    data = members.get("bytes")
    return data is not None and ("binary" in str(data) or (data == pa.null() and "path" in members))


def encoded_json(value: Any, is_list: bool) -> Any:
    """A value as JSON, or a list as that of each item."""
    if not is_list:
        return _ENCODER.encode(value)
    if not isinstance(value, list | None):
        raise ValueError(f"{value!r:.40} is not a list, as its column is declared to be")
    return value and [encoded_json(each, False) for each in value]


def _as_in_json(value: Any) -> Any:
    if isinstance(value, bytes):
        raise SpecError(
            'a column that is declared as "json" holds bytes, which JSON cannot; choose its other '
            "members by their dotted names, with columns="
        )
    return float(value) if isinstance(value, decimal.Decimal) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_in_json)


def _as_json(array: Any, is_list: bool) -> Any:
    """Strings are taken to hold JSON already, as Arrow's and Parquet's own type for it does."""
    wanted = pa.large_list(pa.large_string()) if is_list else pa.large_string()
    inner = getattr(array.type, "value_type", None) if is_list else array.type
    if inner is None and array.type != pa.null():
        return next(leaves("", array))[1]  # It may be a JSON array in a string.
    if inner in (pa.string(), pa.large_string()):
        return array.cast(wanted) if is_list else array.cast(wanted).fill_null("null")
    convert = _converter(array.type, keeps_nulls=True)
    return pa.array([encoded_json(convert(each), is_list) for each in array.to_pylist()], wanted)


def as_conversations(array: Any, is_list: bool) -> Any:
    """One of Chat's columns as JSON, or its images as a list of them.

    A struct has a null for each member that only other rows have, so those are left out.
    """
    if not is_list:
        convert = _converter(array.type, keeps_nulls=False)
        written = [encoded_json(convert(each), False) for each in array.to_pylist()]
        return pa.array(written, pa.large_string())
    if hasattr(array.type, "value_type") or array.type == pa.null():
        return array
    offsets = pa.array(offsets_of(np.asarray(array.is_valid())))
    return pa.LargeListArray.from_arrays(offsets, array.drop_null())


def _converter(kind: Any, keeps_nulls: bool) -> Callable[[Any], Any]:
    """From what pyarrow gives, in which a map is a list of pairs and JSON is a string."""

    def of_struct(value: Any) -> Any:
        given = ((key, each) for key, each in value.items() if keeps_nulls or each is not None)
        return {key: members[key](each) for key, each in given}

    convert: Callable[[Any], Any]
    if getattr(kind, "extension_name", "") == "arrow.json":
        convert = _parsed
    elif _types.is_struct(kind):
        members = {each.name: _converter(each.type, keeps_nulls) for each in kind}
        convert = of_struct
    elif _types.is_map(kind):
        item = _converter(kind.item_type, keeps_nulls)
        return lambda pairs: None if pairs is None else {key: item(each) for key, each in pairs}
    elif hasattr(kind, "value_type") and not _types.is_dictionary(kind):
        item = _converter(kind.value_type, keeps_nulls)
        return lambda items: items and list(map(item, items))
    else:
        return lambda value: value
    return lambda value: None if value is None else convert(value)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise pa.ArrowInvalid(f"a value of its type for JSON is not JSON: {error}") from None


def flat_items(array: Any) -> Flat:
    """For a declared list. A row that is null has no items."""
    return flat(array.flatten())._replace(counts=_lengths_of(array))


def _storage_of(array: Any) -> Any:
    if not isinstance(array.type, pa.FixedShapeTensorType):
        return array.storage
    values, shape = _items_of(array.storage), array.type.shape
    if axes := array.type.permutation:
        if np.argsort(axes).tolist() != axes:
            # Arrow's specification and pyarrow's own writer read such a list in opposite ways.
            raise pa.ArrowInvalid(f"a tensor's axes are permuted by {axes}; store it in C order")
        places = np.arange(len(values)).reshape(-1, *shape).transpose(0, *np.add(axes, 1))
        values, shape = values.take(places.ravel()), places.shape[1:]
    *inner, _ = reversed(shape)
    for side in inner:
        values = pa.FixedSizeListArray.from_arrays(values, side)
    return pa.FixedSizeListArray.from_arrays(values, shape[0], mask=array.is_null())


def _items_of(array: Any) -> Any:
    """Of fixed-size lists, with those of the nulls too."""
    size = array.type.list_size
    return array.values[array.offset * size :][: len(array) * size]


def _lengths_of(array: Any) -> Array:
    measure = pc.binary_length if _is_bytes(array.type) else pc.list_value_length
    return np.asarray(measure(array).fill_null(0), np.int64)


def _is_bytes(kind: Any) -> bool:
    return kind in (pa.large_string(), pa.large_binary())


def filled(array: Any, value: Any) -> Any:
    """One number or text fills the nulls in a list too, and leaves a list that is null empty."""
    kind = array.type
    if _types.is_large_list(kind) and not isinstance(value, list):
        offsets = pa.array(offsets_of(_lengths_of(array)))
        return pa.LargeListArray.from_arrays(offsets, filled(array.flatten(), value))
    if _types.is_fixed_size_list(kind) and not isinstance(value, list):
        return pa.FixedSizeListArray.from_arrays(filled(_items_of(array), value), kind.list_size)
    if kind == pa.null() or (kind == pa.large_list(pa.null()) and value):
        ((_, example),) = leaves("", pa.array([value]))
        array = array.cast(example.type)
    elif _types.is_integer(kind) and isinstance(value, float) and not value.is_integer():
        array = array.cast(pa.float64())
    return array.fill_null(pa.array([value]).cast(array.type)[0])


def flat(array: Any) -> Flat:
    """For what `leaves` gave. It raises TypeError for a type that has no such form."""
    kind, is_null = array.type, np.asarray(array.is_null())
    if _is_bytes(kind):
        form = Form(TEXT if kind == pa.large_string() else BYTES, "uint8", [])
        return Flat(form, _bytes_of(array), is_null.view(np.uint8), _lengths_of(array))
    if _is_fixed(kind):
        values, is_null = _numbers(array)
        return Flat(Form(DENSE, values.dtype.name, [*values.shape[1:]]), values, is_null.view("u1"))
    if not (_types.is_large_list(kind) and _is_fixed(kind.value_type)):
        return _nested(array)
    lengths, (values, holds_null) = _lengths_of(array), _numbers(array.flatten())
    is_null = is_null | (np.diff(offsets_of(holds_null)[offsets_of(lengths)]) > 0)
    form = Form(LIST, values.dtype.name, [*values.shape[1:]])
    return Flat(form, values, is_null.view(np.uint8), lengths)


def _is_fixed(kind: Any) -> bool:
    if _types.is_fixed_size_list(kind):
        return _is_fixed(kind.value_type)
    return not (_is_bytes(kind) or _types.is_large_list(kind))


def _bytes_of(array: Any) -> Array:
    array = array.cast(pa.large_binary()).fill_null(b"")
    if not len(array):
        return np.empty(0, np.uint8)
    offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :]
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[len(array)]]


def _numbers(array: Any) -> tuple[Array, Array]:
    """Also gives whether each row is null, or holds a null."""
    kind, is_null = array.type, np.asarray(array.is_null())
    if _types.is_fixed_size_list(kind):
        (inner, holds_null), rows = _numbers(_items_of(array)), (len(array), kind.list_size)
        return inner.reshape(*rows, *inner.shape[1:]), is_null | holds_null.reshape(rows).any(
            axis=1
        )
    if _types.is_temporal(kind) and not _types.is_interval(kind):
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
    elif kind == pa.null():
        array = array.cast(pa.float32())
    elif not (_types.is_integer(kind) or _types.is_floating(kind) or _types.is_boolean(kind)):
        raise TypeError
    if array.null_count:
        zero = pa.Array.from_buffers(array.type, 1, [None, pa.py_buffer(bytes(8))])[0]
        array = array.fill_null(zero)
    return array.to_numpy(zero_copy_only=False), is_null


def _nested(array: Any) -> Flat:
    """Lists of lists make an array for each sample, if the inner ones are all of one length."""
    count, sides = len(array), []
    faults, rows = np.zeros(count, np.uint8), np.arange(count)  # The sample of each item.
    while True:
        faults[rows[np.asarray(array.is_null())]] = NULL
        if not (hasattr(array.type, "value_type") or _is_bytes(array.type)):
            break
        lengths, longest = _lengths_of(array), np.zeros(count, np.int64)
        np.maximum.at(longest, rows, lengths)
        sides.append(longest)
        if _is_bytes(array.type):
            break
        uneven = rows[lengths != longest[rows]]
        faults[uneven] = np.where(faults[uneven], faults[uneven], JAGGED)
        array, rows = array.flatten(), np.repeat(rows, lengths)
    shapes, is_sound = np.column_stack(sides) * (faults == 0)[:, None], faults[rows] == 0
    array, rows = array.filter(pa.array(is_sound)), rows[is_sound]
    if not _is_bytes(array.type):
        values, _ = _numbers(array)
        return Flat(Form(NESTED, values.dtype.name, [-1] * len(sides)), values, faults, shapes)
    lengths, starts = _lengths_of(array), offsets_of(shapes[rows, -1])
    values, shifts = np.zeros(starts[-1], np.uint8), (starts - offsets_of(lengths))[:-1]
    values[np.arange(lengths.sum()) + np.repeat(shifts, lengths)] = _bytes_of(array)
    return Flat(Form(TEXTS, "uint8", [-1] * len(sides)), values, faults, shapes)
