"""Flags that several commands share. Each can also be set as FEEDLINE_ and its name."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from feedline.wire.auth import Tls
from feedline.wire.urls import is_url
from feedline_server.system.cores import available_threads

DEFAULT_ADDRESS = "127.0.0.1:7460"
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def flag(name: str, help: str, **settings: Any) -> Decorator:
    variable = "FEEDLINE_" + name.removeprefix("--").replace("-", "_").upper()
    settings = {"envvar": variable, "show_envvar": True, **settings}
    # Or FEEDLINE_WORKER_TOKEN would also be the --token of `feedline worker`.
    return click.option(name, help=help, allow_from_autoenv=False, **settings)


def parsed_by(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """A flag's type. Older versions of click would drop the reason that a ValueError gives."""

    @functools.wraps(parse)
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


def together(*flags: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for each in reversed(flags):
            function = each(function)
        return function

    return decorate


def json_flag(function: Callable[..., Any]) -> Callable[..., Any]:
    option = click.option(
        "--json", "as_json", is_flag=True, envvar="FEEDLINE_JSON", help="Print JSON."
    )
    return option(function)


threads_flag = flag(
    "--threads",
    "How many cores to use.",
    type=click.IntRange(1, 1024),
    default=available_threads,
    show_default="all",
)
_FILE = click.Path(exists=True, dir_okay=False)
tls_flags = together(
    flag("--tls-ca", "The authority that signed the other side's certificate.", type=_FILE),
    flag("--tls-cert", "This side's certificate.", type=_FILE),
    flag("--tls-key", "The certificate's key.", type=_FILE),
)


etcd_flags = together(
    flag("--etcd-ca", "The authority that signed etcd's certificate.", type=_FILE),
    flag("--etcd-cert", "The certificate to present to etcd.", type=_FILE),
    flag("--etcd-key", "That certificate's key.", type=_FILE),
    flag("--etcd-user", "If etcd has users. Its gateway does not go by a certificate's name."),
    flag("--etcd-password", "That user's password."),
)


def tls_of(flags: dict[str, Any], prefix: str = "tls") -> Tls | None:
    paths = [flags[f"{prefix}_{part}"] for part in ("ca", "cert", "key")]
    return Tls(*paths) if any(paths) else None


def _share_index(context: click.Context, parameter: click.Parameter, place: str | None) -> None:
    """Through the environment, which every process that this one starts has too."""
    if place and ":/" in place and not place.startswith(("s3://", "gs://", "az://", "https://")):
        raise click.BadParameter(f"{place!r} is neither a folder nor the URL of a bucket")
    if place:
        place = place if is_url(place) else os.path.abspath(os.path.expanduser(place))
        os.environ["FEEDLINE_SHARED_INDEX"] = place


shared_index_flag = flag(
    "--shared-index",
    "A folder or a bucket's URL that holds the index for all hosts.",
    metavar="DIR|URL",
    callback=_share_index,
    expose_value=False,
)
