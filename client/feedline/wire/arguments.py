"""Checks of single arguments, which both the client and the server make."""

from __future__ import annotations

from typing import Any

from feedline.errors import SpecError
from feedline.wire import limits


def member_of(wrapper: Any) -> Any:
    """The message that a Source or an Op holds."""
    kind = wrapper.WhichOneof("kind")
    if kind is None:
        raise SpecError(
            f"this server does not know a {wrapper.DESCRIPTOR.name} of the pipeline; "
            "upgrade it to the client's version"
        )
    return getattr(wrapper, kind)


def check_name(what: str, name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= limits.NAME_LENGTH and name.isprintable()):
        raise SpecError(
            f"{what} must be 1 to {limits.NAME_LENGTH} printable characters, not {name!r:.300}"
        )


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise SpecError(f"{name} must be from {low} to {high}, not {value}")


def check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise SpecError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
