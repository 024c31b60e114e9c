"""Users' own functions as ops."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.spec.arguments import check_field_names, check_target
from feedline.spec.builder import several
from feedline.spec.code import code_of
from feedline.spec.declarations import check_declarations, declarations, written
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["Map"]


class Map(Op):
    """Calls your own function on each sample.

    The function runs in child processes of the workers, so it is not held back by the GIL. A field
    that it returns is dense if the 16 samples that Feedline tries at the start agree on its shape.

    Examples:
        >>> ops = [fl.ops.Map(lambda sample, rng: {"label": sample["label"] % 2}, fields=["label"])]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        function: Called as `function(sample, rng, **args)`, and returns the new sample. A sample is
            a dict of fields, as a batch would hold them. `rng` is a NumPy generator that is seeded
            for that sample. A shared server needs a function at a module's top level, or its name
            as `"module:name"`. A private server takes any callable.
        ragged: The returned fields whose shapes may vary, even if the first samples agree.
        args: Keyword arguments for the function. For a shared server or a pipeline file, JSON must
            be able to hold them.
        fields: The fields that the function gets. What it returns takes their place, and the others
            stay on the fast path. By default it gets all of them.
        kinds: The kind of each returned field, such as `{"depth": "raster"}`. This and the
            remaining arguments are dicts by field, as in `Source.declare`.
        classes: The names of a class field, in the order of their labels. They are required if the
            function returns a class as text.
        flip_pairs: The pairs of keypoints that change places in a flip.
        follows: The field of boxes that a field has an entry for each box of.
        ignore: The class of the pixels that padding adds to a mask.
        channels: How many channels a raster has.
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
