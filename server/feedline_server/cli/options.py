"""Flags that several commands share. Each can also be set as FEEDLINE_ and its name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click
import humanfriendly

from feedline.wire.auth import Tls

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def flag(name: str, help: str, **settings: Any) -> Decorator:
    variable = "FEEDLINE_" + name.removeprefix("--").replace("-", "_").upper()
    settings = {"envvar": variable, "show_envvar": True, "show_default": True, **settings}
    return click.option(name, help=help, **settings)


def together(*flags: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for each in reversed(flags):
            function = each(function)
        return function

    return decorate


def size(text: str) -> int:
    try:
        return int(humanfriendly.parse_size(text))
    except humanfriendly.InvalidSize:
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GiB") from None


_FILE = click.Path(exists=True, dir_okay=False)
tls_flags = together(
    flag("--tls-ca", "The authority that signed the other side's certificate.", type=_FILE),
    flag("--tls-cert", "This side's certificate.", type=_FILE),
    flag("--tls-key", "The certificate's key.", type=_FILE),
)


def tls_of(flags: dict[str, Any]) -> Tls | None:
    paths = [flags["tls_ca"], flags["tls_cert"], flags["tls_key"]]
    return Tls(*paths) if any(paths) else None
