"""Refuses two open Loaders that give different numbers to the same classes or words.

A source numbers the names that it finds. So a validation set that lacks one class shifts the labels
of the classes after it, and nothing in its own data shows that.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from feedline.errors import SpecError
from feedline.v1 import worker_pb2 as pb

# With a smaller share of its names among another's, a data set is taken to be unrelated to it.
_NEARLY_ALL = 0.8
# Every vocabulary has these, so they show nothing.
_RESERVED = ("<pad>", "<unk>")
# By a token of each open Loader.
_open: dict[object, pb.Description] = {}
os.register_at_fork(after_in_child=_open.clear)


class _Numbered(NamedTuple):
    numbering: pb.Numbering
    description: pb.Description

    def names(self) -> Sequence[str]:
        data = self.description
        if self.numbering.things == "words":
            return data.vocabulary or data.classes
        return self.numbering.names or data.classes

    def width(self) -> int:
        return next(f.shape[0] for f in self.description.fields if f.name == self.numbering.field)


def register(description: pb.Description) -> Callable[[], object]:
    """Compares a new Loader with the open ones. Gives the function to call when it closes."""
    if _conflict(description):
        gc.collect()  # A Loader that was dropped, and not closed, is not open.
        if conflict := _conflict(description):
            raise SpecError(conflict)
    _open[token := object()] = description
    return lambda: _open.pop(token, None)


def _conflict(description: pb.Description) -> str | None:
    for other in list(_open.values()):
        for new, old in _pairs(description, other):
            things, field = new.numbering.things, new.numbering.field
            compare = _shifted_features if things == "features" else _renumbered_name
            if difference := compare(new, old):
                return (
                    f"two open Loaders number the {things} of {field!r} differently: {difference}. "
                    "A model that is trained on one would be judged wrongly on the other. Give "
                    f"both sources the training set's {things}, with "
                    f"{new.numbering.argument or old.numbering.argument}. If they are meant to "
                    "differ, give each its own in that way"
                )
    return None


def _pairs(new: pb.Description, old: pb.Description) -> Iterator[tuple[_Numbered, _Numbered]]:
    """Fields go together if they have one name, or if each is its source's only such field."""
    for things in {each.things for each in new.numberings}:
        ours, theirs = ([n for n in data.numberings if n.things == things] for data in (new, old))
        for one in ours:
            for other in theirs:
                is_open_question = one.argument or other.argument
                if is_open_question and (one.field == other.field or len(ours) == len(theirs) == 1):
                    yield _Numbered(one, new), _Numbered(other, old)


def _renumbered_name(new: _Numbered, old: _Numbered) -> str | None:
    if new.names() == old.names():
        return None
    ours, theirs = (
        {name: number for number, name in enumerate(each.names()) if name not in _RESERVED}
        for each in (new, old)
    )
    shared = [name for name in ours if name in theirs]
    moved = next((name for name in shared if ours[name] != theirs[name]), None)
    # The one with fewer names should have taken the other's, unless the user gave it its own.
    lesser = new if len(ours) <= len(theirs) else old
    is_related = len(shared) >= _NEARLY_ALL * min(len(ours), len(theirs))
    if moved is None or not is_related or not lesser.numbering.argument:
        return None
    return (
        f"{moved[:60]!r} is {ours[moved]} of {len(new.names())} in this one, and {theirs[moved]} "
        f"of {len(old.names())} in the one that was opened before"
    )


def _shifted_features(new: _Numbered, old: _Numbered) -> str | None:
    ours, theirs = new.numbering.first_index, old.numbering.first_index
    narrow, wide = sorted((new.width(), old.width()))
    if ours == theirs or not new.numbering.argument or narrow + 1 < _NEARLY_ALL * wide:
        return None
    return f"this one's indices count from {ours}, and those of the one before from {theirs}"
