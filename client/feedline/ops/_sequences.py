"""Ops on tokens and other lists."""

from __future__ import annotations

from feedline.ops._base import Op
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_range

__all__ = ["Truncate"]


class Truncate(Op):
    """Keeps the first `length` tokens."""

    def __init__(self, length: int, field: str = "tokens") -> None:
        super().__init__(length=length, field=field)

    @staticmethod
    def _check(op: pb.Truncate) -> None:
        check_range("length", op.length, 1, (1 << 31) - 1)
