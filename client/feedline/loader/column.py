"""One small field of every sample of a source."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Ragged
from feedline.loader.loader import Loader
from feedline.loader.unwanted import is_media
from feedline.pipeline import Pipeline
from feedline.sources import Concat, Source
from feedline.spec.parts import sources_in
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits

_AT_ONCE = 1 << 13


def column_of(source: Source, name: str, **options: Any) -> Any:
    kinds = {each.WhichOneof("kind") for each in sources_in(source._message)}
    if kinds & {"mix", "balance", "stream"} or source._message.packed.online:
        raise SpecError(
            "a mixture or a stream has other samples at its ids in each epoch, so it has no "
            "column; take that of each of its parts"
        )
    # A Concat reads only the fields that it keeps.
    pipeline = Pipeline(Concat([source], fields=[name]))
    with Loader(pipeline, _AT_ONCE, shuffle=False, rank=0, world_size=1, **options) as loader:
        (field,) = loader._connected().description.fields
        if is_media(field) or field.is_list or field.form == pb.FORM_CSR:
            raise SpecError(
                f"column gives numbers, text or JSON, and {name!r} is of the kind {field.kind}; "
                "read it with a Loader"
            )
        parts, size = list[Any](), 0
        for batch in loader:
            column = batch[name]
            size += (column.values if isinstance(column, Ragged) else column).nbytes
            if size > limits.BATCH_BYTES:
                raise SpecError(
                    f"{name!r} takes over {limits.BATCH_BYTES} bytes; read it with a Loader"
                )
            parts.append(batch.text(name) if field.is_text else column)
    if field.is_text:
        values = (each for part in parts for each in part)
        return np.fromiter(map(json.loads, values) if field.kind == "json" else values, object)
    if field.form == pb.FORM_RAGGED:
        return Ragged(
            *(np.concatenate([getattr(p, n) for p in parts]) for n in ("values", "shapes"))
        )
    return np.concatenate(parts)
