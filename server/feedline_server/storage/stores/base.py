"""What every object store offers."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from feedline.errors import AccessError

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

    def __init__(self, name: str) -> None:
        """`name` is what follows the scheme, up to the first slash."""
        self.name = name

    @abc.abstractmethod
    def stat(self, url: str) -> Stat: ...

    @abc.abstractmethod
    def listing(self, folder: str) -> tuple[list[str], dict[str, Stat]]:
        """The names of its subfolders, and its objects by name."""

    @abc.abstractmethod
    def get(self, url: str, start: int, stop: int) -> tuple[Any, Stat]:
        """A buffer of these bytes, or of fewer if the object ends before `stop`."""

    def put(self, url: str, file: Path) -> None:
        """The object appears whole, or not at all."""
        raise AccessError(f"cannot write {url}, as Feedline only reads from {self.scheme}://")

    def delete(self, url: str) -> None:
        raise AccessError(f"cannot delete {url}, as Feedline only reads from {self.scheme}://")

    def pinned(self, url: str) -> str:
        """A URL, or a pattern, that will always name the data that this one names now."""
        return url
