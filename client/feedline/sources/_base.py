"""What all sources share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from feedline._builder import BUILDERS, Builder, several
from feedline._declarations import declarations, written
from feedline._paths import PathLike, absolute
from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb

Patterns = PathLike | Iterable[PathLike]
_Source = TypeVar("_Source", bound="Source")


class Source(Builder):
    """The base of all sources."""

    _wrapper = pb.Source

    def declare(
        self: _Source,
        kinds: Mapping[str, str] | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        flip_pairs: Mapping[str, Sequence[Sequence[int]]] | None = None,
        follows: Mapping[str, str] | None = None,
        ignore: Mapping[str, int] | None = None,
        channels: Mapping[str, int] | None = None,
    ) -> _Source:
        """Returns a new source whose fields have these kinds, such as `{"depth": "raster"}`.

        `classes` fixes the names of a class field, as a validation set needs. `flip_pairs` says
        which keypoints change places under a flip. `follows` says which boxes a field belongs to,
        where a sample has several fields of boxes. `ignore` is the class that a mask is padded
        with, and `channels` is how many a raster has.
        """
        options = classes, flip_pairs, follows, ignore, channels
        declared = declarations(self._message.declared, kinds, *options)
        twin = copy.copy(self)
        twin._message = copy.deepcopy(self._message)
        twin._message.ClearField("declared")
        twin._message.declared.extend(declared)
        return twin

    def select(self, ids: Iterable[int]) -> Source:
        """Those samples, in that order."""
        return _derived("Select", self, ids)

    def take(self, n: int) -> Source:
        """The first `n` samples."""
        return _derived("Take", self, n)

    def split(
        self, fractions: Sequence[float], seed: int = 0, by: str | None = None
    ) -> list[Source]:
        """Random parts that cover it, and share no sample. Classes of `by` keep their shares."""
        fractions = several(fractions)
        parts = range(max(len(fractions), 1))
        return [_derived("Split", self, fractions, part, seed, by) for part in parts]

    def filter(self, function: str | Callable[..., Any], fields: Sequence[str]) -> Source:
        """The samples for which `function(sample)` is true. It sees only `fields`."""
        return _derived("Filter", self, function, fields)

    def repeat(self, n: int) -> Source:
        """Each sample `n` times an epoch, with random draws of its own each time."""
        return _derived("Repeat", self, n)

    def balance(self, by: str = "label") -> Source:
        """A mixture of that field's classes, with equal weights."""
        return _derived("Balance", self, by)

    def __repr__(self) -> str:
        given = written(self._message.declared).items()
        arguments = ", ".join(f"{key}={value!r}" for key, value in given)
        return super().__repr__() + (f".declare({arguments})" if arguments else "")


def _derived(name: str, *arguments: Any) -> Source:
    """By name, as those classes derive from Source."""
    builder: Callable[..., Any] = BUILDERS[name]
    source: Source = builder(*arguments)
    return source


def class_folder(
    root: PathLike, classes: Sequence[str] | None, exclude: str | Sequence[str] | None
) -> dict[str, Any]:
    """The arguments of a message for a folder with one subfolder for each class."""
    lists = {"classes": classes, "exclude": exclude}
    given = {key: several(each) for key, each in lists.items() if each is not None}
    return {"root": absolute(root), **given}


def patterns_of(given: Patterns, key: str = "pattern") -> dict[str, Any]:
    """The arguments of a message for one pattern, or for a list of them."""
    patterns = [absolute(each) for each in several(given)]
    if not patterns:
        raise SpecError("the list of files is empty")
    return {key: patterns[0], "more_patterns": patterns[1:] or None}


def with_one_list(arguments: dict[str, Any], key: str = "pattern") -> dict[str, Any]:
    """Undoes `patterns_of`."""
    if more := arguments.pop("more_patterns", None):
        arguments[key] = [arguments[key], *more]
    return arguments
