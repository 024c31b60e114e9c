"""What every object store offers."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from feedline.errors import AccessError, SpecError
from feedline.wire.urls import redacted

REQUESTS_AT_ONCE = 64
# By the scheme of their URLs.
STORES: dict[str, type[Store]] = {}


class Stat(NamedTuple):
    size: int
    # What the store gives to tell one content of the object from another, such as an ETag.
    tag: str = ""
    # Whether the tag is a hash of the content, and so means the same under any name.
    is_digest: bool = False
    # In seconds, or 0 if the store did not say.
    modified: int = 0


# The names of a folder's subfolders, and its objects by name.
Listing = tuple[list[str], dict[str, Stat]]


class DeniedError(AccessError):
    """The store has refused. `lacks_right` means that it accepts the credentials as such."""

    def __init__(self, message: str, code: str = "", lacks_right: bool = False) -> None:
        super().__init__(message)
        self.code, self.lacks_right = code, lacks_right


class Store(abc.ABC):
    """One bucket, container or host. Any number of threads may call it, each with a whole URL.

    An absent object is a FileNotFoundError, and a fault that may pass an UnavailableError.
    """

    scheme: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "scheme" in vars(cls):
            STORES[cls.scheme] = cls

    def __init__(self, name: str, check: Callable[[str], object]) -> None:
        """`name` follows the scheme, up to the first slash. `check` keeps a URL to the roots."""
        self.name, self.check = name, check

    @classmethod
    def spellings(cls, url: str) -> list[str]:
        """The URL in plain forms that end in a slash, one of which a data root must begin.

        The first is the most exact. There are none if it has a part that leads up.
        """
        name, *parts = url.partition("://")[2].split("/")
        parts = [name, *(part for part in parts if part not in ("", "."))]
        return [] if ".." in parts else [f"{cls.scheme}://{'/'.join(parts)}/"]

    @classmethod
    def root(cls, url: str) -> str:
        """What the spellings of the URLs within this data root begin with."""
        if not (spellings := cls.spellings(url)):
            raise SpecError(f"the data root {redacted(url)} may not have .. in it")
        return spellings[0]

    @abc.abstractmethod
    def stat(self, url: str) -> Stat: ...

    @abc.abstractmethod
    def listing(self, folder: str) -> Listing:
        """A folder that does not exist is empty."""

    @abc.abstractmethod
    def get(self, url: str, start: int, stop: int) -> tuple[Any, Stat]:
        """A buffer of these bytes, or of fewer if the object ends before `stop`."""

    def put(self, url: str, file: Path) -> None:
        """The object appears whole, or not at all."""
        raise self._only_read("write", url)

    def delete(self, url: str) -> None:
        """It is no fault if the object is already gone."""
        raise self._only_read("delete", url)

    def pinned(self, url: str, pins: dict[str, str]) -> str:
        """A URL, or a pattern, that will always name the data that this one names now.

        Calls that share `pins` agree on what "now" is. The store keeps its answers there.
        """
        return url

    def _only_read(self, verb: str, url: str) -> AccessError:
        return AccessError(
            f"cannot {verb} {redacted(url)}, as Feedline only reads from {self.scheme}://"
        )


def is_on(variable: str, default: str = "") -> bool:
    return (os.environ.get(variable) or default).lower() in ("1", "true", "on", "yes", "y")


def first_set(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)
