"""Users' own functions as ops."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline._builder import several
from feedline._checks import (
    check_field_names,
    check_target,
)
from feedline._declarations import check_declarations, declarations, written
from feedline._objects import code_of
from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["Map"]


class Map(Op):
    """Calls `function(sample: dict, rng: np.random.Generator, **args) -> dict` on each sample.

    `function` is "module:name", or the function itself, or on a private server any callable.
    `ragged` is as in `sources.Dataset`. With `fields`, the function gets only those, and what it
    returns takes their place. The other arguments declare what it returns, as in `Source.declare`.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        ragged: Sequence[str] = (),
        *,
        args: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        flip_pairs: Mapping[str, Sequence[Sequence[int]]] | None = None,
        follows: Mapping[str, str] | None = None,
        ignore: Mapping[str, int] | None = None,
        channels: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(args, Mapping | None) or not all(isinstance(k, str) for k in args or ()):
            raise SpecError(f"Map: args must be a dict of keyword arguments, not {args!r:.80}")
        code = code_of("Map", function, dict(args or {}))
        super().__init__(
            function=code.target,
            arguments=code.arguments if args else None,
            pickle=code.digest,
            ragged=several(ragged),
            fields=None if fields is None else {"names": several(fields)},
            kinds=declarations((), kinds, classes, flip_pairs, follows, ignore, channels) or None,
        )
        self._attached = code.attached

    def _written(self) -> dict[str, Any]:
        op, arguments = self._message.map, super()._written()
        if op.HasField("fields"):
            arguments["fields"] = list(op.fields.names)
        if op.arguments:
            arguments["args"] = json.loads(arguments.pop("arguments"))
        return arguments | written(op.kinds)

    @staticmethod
    def _check(op: pb.Map) -> None:
        check_target(op.function, op.pickle)
        check_field_names(op.fields.names)
        check_declarations(op.kinds)
