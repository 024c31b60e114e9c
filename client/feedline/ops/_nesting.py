"""Ops that hold other ops."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Op, check_nesting, messages_of
from feedline.spec.builder import check_member, several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range, member_of

__all__ = ["RandomApply", "RandomChoice"]

_ON_LISTS = pb.Tokenize, pb.Chat, pb.PadTo, pb.Truncate, pb.RandomItems
_ON_SOUND = pb.Resample, pb.AudioCrop, pb.LogMel, pb.SpecAugment
_MOST_EPOCHS_LISTED, _LAST_EPOCH = 10_000, (1 << 63) - 1


class RandomApply(Op):
    """Applies a list of ops to a random share of the samples.

    Examples:
        >>> ops = [fl.ops.RandomApply([fl.ops.ColorJitter(0.4, 0.4), fl.ops.GaussianBlur(5)], 0.8)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        ops: Ops on images. A sample gets all of them or none. They cannot include `Normalize`,
            `SampleFrames`, `Views` or `Map`.
        p: The probability that a sample gets them.
        epochs: The epochs in which they apply, counted from 0, such as `range(290)` or a list. In
            any other, no sample gets them. A range may be a dict, as it is in a pipeline file:
            `{"start": 290}` has no end, and `{"stop": 290}` begins at 0.
    """

    def __init__(
        self,
        ops: Sequence[Op],
        p: float = 0.5,
        epochs: Iterable[int] | Mapping[str, int] | None = None,
    ) -> None:
        self._ops = several(ops)
        ranges = None if epochs is None else _ranges_of(epochs)
        super().__init__(ops=inner_messages(self._ops), p=p, epochs=ranges)

    def _written(self) -> dict[str, Any]:
        written = super()._written() | {"ops": self._ops}
        if ranges := written.get("epochs"):
            written["epochs"] = [each["start"] for each in ranges] if ranges[1:] else ranges[0]
        return written

    @staticmethod
    def _check(op: pb.RandomApply) -> None:
        check_range("p", op.p, 0, 1)
        check_range("the number of epochs in a list", len(op.epochs), 0, _MOST_EPOCHS_LISTED)
        for each in op.epochs:
            check_range("an epoch", min(each.start, each.stop), 0, _LAST_EPOCH)
            check_range("the step of the epochs", each.step, 1, _LAST_EPOCH)
        check_nested(op.ops, pb.Normalize, pb.SampleFrames)


class RandomChoice(Op):
    """Applies one of several ops, chosen at random for each sample.

    The images are dense only if all the ops give one size.

    Examples:
        >>> ops = [fl.ops.RandomChoice([fl.ops.CenterCrop(64), fl.ops.Resize((64, 64))], p=[3, 1])]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        ops: Ops on images. To make several into one choice, wrap them in `RandomApply(p=1)`. They
            cannot include `Normalize`, `SampleFrames`, `Views` or `Map`.
        p: A weight for each op. By default all are equally likely.
    """

    def __init__(self, ops: Sequence[Op], p: Sequence[float] | None = None) -> None:
        self._ops = several(ops)
        super().__init__(ops=inner_messages(self._ops), p=None if p is None else several(p))

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"ops": self._ops}

    @staticmethod
    def _check(op: pb.RandomChoice) -> None:
        check_range("the number of ops", len(op.ops), 1, limits.OPS)
        if op.p and (len(op.p) != len(op.ops) or not any(op.p)):
            raise SpecError(f"p must have a weight for each of the {len(op.ops)} ops, not all 0")
        for weight in op.p:
            check_range("each weight in p", weight, 0, 1e12)
        check_nested(op.ops, pb.Normalize, pb.SampleFrames)


def _ranges_of(epochs: Any) -> list[dict[str, Any]]:
    """One for a range, or one for each epoch of a list. It is never empty."""
    if isinstance(epochs, range):
        ascending = epochs if epochs.step > 0 else epochs[::-1]
        return [{name: getattr(ascending, name) for name in ("start", "stop", "step")}]
    if isinstance(epochs, Mapping):
        return [{"start": 0, "stop": _LAST_EPOCH, "step": 1, **epochs}]
    try:
        listed = map(operator.index, itertools.islice(epochs, _MOST_EPOCHS_LISTED + 1))
        return [{"start": n, "stop": n + 1, "step": 1} for n in listed] or _ranges_of(range(0))
    except TypeError:
        raise SpecError(
            "RandomApply: epochs must be a range or a list of whole numbers, such as range(290), "
            f"not {epochs!r:.80}"
        ) from None


def inner_messages(ops: Sequence[Op]) -> list[Any]:
    check_nesting(messages := messages_of(ops))
    return messages


def check_nested(ops: Sequence[pb.Op], *barred: type) -> None:
    for op in map(member_of, ops):
        if isinstance(op, (pb.Map, pb.Views, *_ON_LISTS, *_ON_SOUND, *barred)):
            raise SpecError(f"it cannot hold {type(op).__name__}")
        check_member(op)
