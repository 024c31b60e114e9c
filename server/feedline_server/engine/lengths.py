"""How long each sample's field will be, without making the samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline_server.engine.compile import Program
from feedline_server.engine.stages import CallMap, Convert
from feedline_server.engine.token_scan import TokenScan
from feedline_server.ops.base import ColumnOp
from feedline_server.ops.sequences import Tokenize
from feedline_server.schema import NUMBERS
from feedline_server.sources.base import Reader
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context


class Lengths:
    """Of one field. Call `prepare` before the others."""

    def __init__(self, program: Program, reader: Reader, name: str) -> None:
        self._reader, self._later = reader, list[ColumnOp[Any]]()
        self.tokenize: Tokenize | None = None
        for stage in reversed(program.stages):
            if isinstance(stage, CallMap) and stage.forms and name in stage.forms.schema:
                raise SpecError(
                    f"a Map gives {name!r}, so its lengths are not known ahead: after a Map, only "
                    "images can be bucketed. Leave it out of the Map's fields="
                )
            if isinstance(stage, Convert) and name in stage.op.outputs:
                if self.tokenize is not None:
                    raise SpecError(f"{stage.op.name} changes {name!r} before it is tokenized")
                self._later.insert(0, stage.op)
                if isinstance(stage.op, Tokenize):
                    self.tokenize, name = stage.op, stage.op.arguments.field
        self._field = program.source_schema[name]
        self._scan: TokenScan | None = None

    def prepare(self, activity: Activity, context: Context) -> None:
        """It reads the whole source, if nothing less tells the lengths."""
        if self.tokenize or self._reader.runs_code or self._field.encoding == NUMBERS:
            tokenizer = self.tokenize.tokenizer if self.tokenize else None
            scan = TokenScan(self._reader, self._field, tokenizer, keeps_tokens=False)
            scan.run(activity, context)
            self._scan = scan

    def before_ops(self, records: Array) -> Array:
        if self._scan is not None:
            return self._scan.lengths(records)
        if not self._field.is_ragged and not self._field.encoding:
            return np.full_like(records, self._field.shape[0])
        return self._reader.lengths(self._field.name, records)

    def delivered(self, records: Array) -> Array:
        lengths = self.before_ops(records)
        for op in self._later:
            lengths = op.lengths_after(lengths)
        return lengths
