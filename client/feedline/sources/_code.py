"""Users' own data sets as sources."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from feedline._builder import several
from feedline._checks import check_target
from feedline._objects import code_of
from feedline.errors import SpecError
from feedline.sources._base import Source
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["Dataset"]


class Dataset(Source):
    """Any map-style data set, Gluon's and torch's included, which `factory(**args)` makes.

    `factory` is "module:name", or the function or class itself. On a private server it may also be
    any callable, or the data set itself. A field is dense if a few samples agree on its shape;
    `ragged` names those that may vary all the same.
    """

    def __init__(
        self, factory: str | Callable[..., Any] | Any, *, ragged: Sequence[str] = (), **args: Any
    ) -> None:
        kind = type(factory)
        is_made = hasattr(kind, "__getitem__") and not isinstance(factory, str | type)
        if not (
            hasattr(kind, "__len__") if is_made else callable(factory) or isinstance(factory, str)
        ):
            raise SpecError(
                f"Dataset takes an object with __len__ and __getitem__, or what makes one, not a "
                f"{kind.__name__}. Samples that come in a stream must be put in a list or in files"
            )
        if is_made and args:
            raise SpecError(f"Dataset: this {kind.__name__} is made, so it takes no arguments")
        code = code_of("Dataset", factory, None if is_made else args, keeps_keys=False)
        super().__init__(
            factory=code.target,
            arguments=code.arguments,
            ragged=several(ragged),
            pickle=code.digest,
        )
        self._attached = code.attached

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        return {**json.loads(written.pop("arguments")), **written}

    @staticmethod
    def _check(source: pb.Dataset) -> None:
        check_target(source.factory, source.pickle)
