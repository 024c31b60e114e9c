"""Text: UTF-8 bytes."""

from __future__ import annotations

from collections.abc import Sequence

from feedline.fields import Array, Ragged
from feedline_server.kinds.base import Kind, MisfitError, collated, converted_rows, holds_bytes
from feedline_server.schema import Field, Stored


class Text(Kind):
    name = "text"
    varies = True

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if not holds_bytes(field):
            raise MisfitError("text is a string, or its UTF-8 bytes")
        return Field(
            field.name, field.dtype, (-1,), self.name, is_declared=True, is_text=field.is_text
        )

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        whole = collated(field, column)
        if isinstance(whole, Ragged) and _is_utf8(whole):
            return whole
        return converted_rows(field, column, failures, _checked)


def _is_utf8(column: Ragged) -> bool:
    """All the samples at once: they are if their whole is, and none begins inside a character."""
    starts = column.offsets[:-1][column.shapes[:, 0] > 0]
    try:
        str(column.values.data, "utf-8")
    except UnicodeDecodeError:
        return False
    return not (column.values[starts] >> 6 == 2).any()


def _checked(values: Array) -> Array:
    try:
        values.tobytes().decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    return values
