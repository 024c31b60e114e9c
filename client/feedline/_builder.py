"""What sources and ops share: each only fills in one proto message."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from google.protobuf import text_format
from google.protobuf.message import Message

from feedline.errors import SpecError
from feedline.wire.arguments import check_member, member_of


class Builder:
    """Fills the member of `_wrapper`'s oneof that has the subclass's name."""

    _wrapper: ClassVar[type[Message]]

    def __init__(self, **arguments: Any) -> None:
        members = self._wrapper.DESCRIPTOR.fields
        by_name = {field.message_type.name: field.name for field in members if field.message_type}
        name = next(cls.__name__ for cls in type(self).__mro__ if cls.__name__ in by_name)
        self._arguments = arguments
        self._message: Any = self._wrapper()
        member = getattr(self._message, by_name[name])
        member.SetInParent()
        for key, value in arguments.items():
            try:
                # Protobuf would take None for 0.
                numeric = isinstance(getattr(member, key), int | float)
                if (
                    value is None
                    and numeric
                    and not member.DESCRIPTOR.fields_by_name[key].has_presence
                ):
                    raise ValueError("it needs a value")
                member.MergeFrom(type(member)(**{key: value}))
            except (TypeError, ValueError) as error:
                raise SpecError(f"{name}: {key}={value!r} is not valid ({error})") from None
        check_member(member)

    def _written(self) -> dict[str, Any]:
        """The arguments that would make this again, for a pipeline file."""
        given = self._arguments.items()
        return {
            key: value[0]
            if isinstance(value, list) and len(value) == 1 and isinstance(value[0], int | float)
            else value
            for key, value in given
            if value is not None
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._message == other._message

    def __hash__(self) -> int:
        return hash(self._message.SerializeToString(deterministic=True))

    def __repr__(self) -> str:
        arguments = text_format.MessageToString(
            member_of(self._message), as_one_line=True, use_short_repeated_primitives=True
        )
        return f"{type(self).__name__}({arguments})"


def several(value: Any) -> list[Any]:
    """One value or a sequence of them, as a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def target_of(code: str | Callable[..., Any]) -> str:
    """The "module:name" by which a worker finds a function or class."""
    if isinstance(code, str):
        return code
    return f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', code)}"
