"""What sources and ops share: each only fills in one proto message."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, ClassVar, SupportsIndex

from google.protobuf import text_format
from google.protobuf.message import Message

from feedline.errors import SpecError
from feedline.wire.arguments import member_of

# Every source and op, by the name of its message.
BUILDERS: dict[str, type[Builder]] = {}


class Builder:
    """Fills the member of `_wrapper`'s oneof that has the subclass's name."""

    _wrapper: ClassVar[type[Message]]
    # By digest: the long lists and the pickles that its message names.
    _attached: Mapping[str, bytes] = MappingProxyType({})

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(("feedline.ops.", "feedline.sources.")):
            BUILDERS[cls.__name__] = cls

    @staticmethod
    def _check(message: Any, /) -> None:
        """Raises SpecError for a wrong argument. The server calls it again, trusting no client."""

    @classmethod
    def _members(cls) -> dict[str, str]:
        """For the name of each message in the oneof, the name of its field."""
        members: Any = cls._wrapper.DESCRIPTOR.oneofs_by_name["kind"].fields
        return {field.message_type.name: field.name for field in members}

    def __init__(self, **arguments: Any) -> None:
        by_name = self._members()
        name = next(cls.__name__ for cls in type(self).__mro__ if cls.__name__ in by_name)
        # torchvision names its interpolations by an Enum, whose values are Feedline's names.
        arguments = {n: v.value if isinstance(v, Enum) else v for n, v in arguments.items()}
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
                raise SpecError(f"{name}: {key}={value!r:.200} is not valid ({error})") from None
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

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A pickle names the class alone, so it still opens when that moves to another module."""
        if BUILDERS.get(name := type(self).__name__) is not type(self):
            return super().__reduce_ex__(protocol)
        return _unfilled, (name,), vars(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._message == other._message

    def __hash__(self) -> int:
        return hash(self._message.SerializeToString(deterministic=True))

    def __repr__(self) -> str:
        arguments = text_format.MessageToString(
            member_of(self._message), as_one_line=True, use_short_repeated_primitives=True
        )
        return f"{type(self).__name__}({arguments})"


def _unfilled(name: str) -> Builder:
    """Stored pickles name this function."""
    return object.__new__(BUILDERS[name])


def check_member(member: Any) -> None:
    """Checks the arguments of one source or op."""
    try:
        BUILDERS[member.DESCRIPTOR.name]._check(member)
    except SpecError as error:
        raise SpecError(f"{member.DESCRIPTOR.name}: {error}") from None


def several(value: Any) -> list[Any]:
    """One value or a sequence of them, as a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
