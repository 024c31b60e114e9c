"""What all ops share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.spec.builder import Builder
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits

Ints = int | Sequence[int]
Floats = float | Sequence[float]


class Op(Builder):
    """The base of all ops. An op describes one step of a `Pipeline`, and the workers carry it out.

    An op that crops, resizes, flips or turns moves all of a sample's images, masks, boxes and
    keypoints together. Random draws depend only on the seed, the epoch, the sample and the op's
    place in the pipeline.
    """

    _wrapper = pb.Op


def messages_of(ops: Sequence[Op]) -> list[Any]:
    for op in ops:
        if not isinstance(op, Op):
            raise SpecError(f"{op!r} is not an op; use those of feedline.ops, or wrap it in Map")
    return [op._message for op in ops]


def flattened(ops: Sequence[pb.Op], depth: int = 0) -> Iterator[pb.Op]:
    """The ops and all that they hold. It refuses deep nesting, which protobuf cannot copy."""
    if ops and depth > limits.NESTING:
        raise SpecError(f"the ops are nested over {limits.NESTING} deep")
    for op in ops:
        yield op
        for inner in (
            op.random_apply.ops,
            op.random_choice.ops,
            *(view.ops for view in op.views.views),
        ):
            yield from flattened(inner, depth + 1)


def check_nesting(ops: Sequence[pb.Op]) -> None:
    """Checks ops that are about to go inside another op."""
    list(flattened(ops, 1))
