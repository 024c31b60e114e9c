"""How long each sample's field will be, without making the samples."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline_server.engine.batch import Tools
from feedline_server.engine.compile import Program
from feedline_server.engine.durations import DurationScan
from feedline_server.engine.stages import CallMap, Convert, Open
from feedline_server.engine.token_scan import TokenScan
from feedline_server.ops.base import ColumnOp
from feedline_server.ops.sequences import Tokenize
from feedline_server.ops.sound import SoundOp
from feedline_server.ops.spectra import LogMel
from feedline_server.sources.base import Reader, lengths_in
from feedline_server.storage.digest import digest
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.types.audio import rate_field_of
from feedline_server.types.base import Encoding, Field, Sparse

_MICROSECONDS = 10**6


class Lengths:
    """Of one field, in its items, or for sound in microseconds. Call `prepare` first."""

    def __init__(self, program: Program, reader: Reader, name: str) -> None:
        self._reader, self._later, self._name = reader, list[ColumnOp[Any]](), name
        self.tokenize: Tokenize | None = None
        self._sound: Field | None = None
        for stage in reversed(program.stages):
            if isinstance(stage, CallMap) and stage.forms and name in stage.forms.schema:
                raise SpecError(
                    f"a Map gives {name!r}, so its lengths are not known ahead: after a Map, only "
                    "images can be bucketed. Leave it out of the Map's fields="
                )
            if isinstance(stage, Open) and stage.field.name == name and rate_field_of(stage.field):
                self._sound = stage.field
            if isinstance(stage, Convert) and name in stage.op.outputs:
                if self.tokenize is not None:
                    raise SpecError(f"{stage.op.name} changes {name!r} before it is tokenized")
                # A spectrum counts for as long as its sound was.
                self._later = [] if isinstance(stage.op, LogMel) else [stage.op, *self._later]
                if isinstance(stage.op, Tokenize):
                    self.tokenize, name = stage.op, stage.op.arguments.field
        self._schema, self._field = program.source_schema, program.source_schema[name]
        self.is_of_sound = self._sound is not None
        self._scan: TokenScan | None = None

    def prepare(self, activity: Activity, context: Context, tools: Tools) -> None:
        """It reads the whole source, if nothing less tells the lengths."""
        if self._sound is not None:
            self._durations = DurationScan(self._reader, self._sound, self._schema, tools)
            self._durations.run(activity, context)
        elif (
            self.tokenize or self._reader.info.runs_code or self._field.encoding == Encoding.NUMBERS
        ):
            tokenizer = self.tokenize.tokenizer if self.tokenize else None
            scan = TokenScan(self._reader, self._field, tokenizer, keeps_tokens=False)
            scan.run(activity, context)
            self._scan = scan

    @property
    def faults(self) -> list[list[str]]:
        """The name and the fault of each bad sample whose tokens it tried to count."""
        return self._scan.faults if self._scan else []

    @property
    def change(self) -> str:
        """As a Tokenizer's."""
        return self._scan.change if self._scan else ""

    @cached_property
    def digest(self) -> int:
        """Of the lengths before the ops. It is never 0, and JSON holds it exactly."""
        return 1 + int(digest(self.before_ops(self._reader.info.ids.records_of(None)))[:13], 16)

    def before_ops(self, records: Array) -> Array:
        if self.is_of_sound:
            return _microseconds(*self._durations.rates_and_lengths(records))
        if self._scan is not None:
            return self._scan.lengths(records)
        if (
            not self._field.is_ragged
            and not self._field.encoding
            and not isinstance(self._field.type, Sparse)
        ):
            return np.full_like(records, self._field.shape[0])
        return lengths_in(self._reader, self._field.name, records)

    def delivered(self, records: Array) -> Array:
        if self.is_of_sound:
            rates, lengths = self._durations.rates_and_lengths(records)
        else:
            rates, lengths = records[:0], self.before_ops(records)
        if self._scan and self.tokenize and self.tokenize.arguments.HasField("eos"):
            lengths = lengths - self._scan.ends_in(records, self.tokenize.arguments.eos)
        for op in self._later:
            if isinstance(op, SoundOp):
                rates, lengths = op.rates_and_lengths(self._name, rates, lengths)
            else:
                lengths = op.lengths_after(lengths)
        return _microseconds(rates, lengths) if self.is_of_sound else lengths

    def units(self, budget: float) -> int:
        return round(budget * _MICROSECONDS) if self.is_of_sound else int(budget)

    def over(self, length: int, budget: float) -> str:
        """Why a sample that is over the budget is bad."""
        size = f"lasts {length / _MICROSECONDS:g} s" if self.is_of_sound else f"are {length}"
        cutter = "AudioCrop(pad=False)" if self.is_of_sound else "Truncate"
        return (
            f"its {self._name} {size}, over the batch_budget of {budget:.10g}; raise that, or put "
            f"{cutter} in the ops"
        )


def _microseconds(rates: Array, lengths: Array) -> Array:
    rounded_up: Array = -(-lengths * _MICROSECONDS // rates)
    return rounded_up
