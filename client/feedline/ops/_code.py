"""Users' own functions as ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline._builder import several, target_of
from feedline._checks import (
    check_field_names,
    check_target,
)
from feedline._declarations import check_declarations, declarations, written
from feedline.ops._base import Op
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["Map"]


class Map(Op):
    """Calls `function(sample: dict, rng: np.random.Generator) -> dict` on each sample.

    `function` is "module:name", or the function itself. `ragged` is as in `sources.Dataset`.
    With `fields`, the function gets only those, and what it returns takes their place. The other
    arguments declare what it returns, as those of `Source.declare` do.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        ragged: Sequence[str] = (),
        *,
        fields: Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        flip_pairs: Mapping[str, Sequence[Sequence[int]]] | None = None,
        follows: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(
            function=target_of(function),
            ragged=several(ragged),
            fields=None if fields is None else {"names": several(fields)},
            kinds=declarations((), kinds, classes, flip_pairs, follows) or None,
        )

    def _written(self) -> dict[str, Any]:
        op, arguments = self._message.map, super()._written()
        if op.HasField("fields"):
            arguments["fields"] = list(op.fields.names)
        return arguments | written(op.kinds)

    @staticmethod
    def _check(op: pb.Map) -> None:
        check_target(op.function)
        check_field_names(op.fields.names)
        check_declarations(op.kinds)
