"""Users' own data sets as sources."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.sources._base import Source
from feedline.spec.arguments import check_target
from feedline.spec.builder import several
from feedline.spec.code import code_of
from feedline.v1 import pipeline_pb2 as pb

__all__ = ["Dataset"]


class Dataset(Source):
    """Your own map-style data set, such as one of torch's or Gluon's.

    A sample's id is its index. If the samples are dicts, their keys are the fields. If they are
    tuples, the fields are usually `image` and `label`. Feedline tries 16 samples at the start, and
    a field is dense if they agree on its shape.

    Examples:
        >>> rows = [{"x": [n, n + 0.5], "label": n % 2} for n in range(8)]
        >>> source = fl.sources.Dataset(rows)

    Args:
        factory: The function or class that makes the data set, or its name as `"module:name"`. A
            shared server needs one at a module's top level. A private server also takes any other
            callable, or the data set itself, which is pickled at once.
        ragged: The fields whose shapes may vary, even if the first samples agree.
        **args: Keyword arguments for `factory`. For a shared server or a pipeline file, JSON must
            be able to hold them.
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
