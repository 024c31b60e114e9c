"""Users' own data sets as sources."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from feedline._builder import several, target_of
from feedline._checks import (
    check_target,
)
from feedline.errors import SpecError
from feedline.sources._base import Source
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["Dataset"]


class Dataset(Source):
    """Any map-style data set, Gluon's and torch's included, which `factory(**args)` makes.

    `factory` is "module:name", or the function or class itself. A field is dense if a few samples
    agree on its shape; `ragged` names those that may vary all the same.
    """

    def __init__(
        self, factory: str | Callable[..., Any], *, ragged: Sequence[str] = (), **args: Any
    ) -> None:
        try:
            arguments = json.dumps(args, sort_keys=True, default=os.fspath)
        except (TypeError, ValueError):
            raise SpecError(
                "Dataset: the arguments must be numbers, text, paths, lists or dicts; "
                "make anything else inside the factory"
            ) from None
        super().__init__(factory=target_of(factory), arguments=arguments, ragged=several(ragged))

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        return {**json.loads(written.pop("arguments")), **written}

    @staticmethod
    def _check(source: pb.Dataset) -> None:
        check_target(source.factory)
