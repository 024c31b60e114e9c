"""Concat, Mix and balance."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.plan.mixture import Mixture
from feedline_server.sources.base import Opening, Reader, opens
from feedline_server.sources.groups import groups_of, kept_if_large
from feedline_server.sources.joined import Joined, by_part
from feedline_server.sources.select import checked_size
from feedline_server.sources.wrapper import Wrapper
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index

_INDEX_VERSION = 2


@opens(pb.Concat)
class ConcatReader(Joined):
    def __init__(self, source: pb.Concat, opening: Opening) -> None:
        super().__init__("Concat", list(map(opening.part, source.sources)), source.fields)
        if all(tokens := [part.tokens_per_sample for part in self.parts]):
            self.tokens_per_sample = float(np.average(tokens, weights=[p.size for p in self.parts]))
        self.size = checked_size(sum(part.size for part in self.parts))
        self._first_ids = offsets_of(np.array([part.size for part in self.parts]))

    def records_at(self, ids: Array, epoch: int) -> Array:
        records = np.empty(len(ids), np.int64)
        for number, rows, own in self._among(self._first_ids, ids):
            records[rows] = self._first_records[number] + self.parts[number].records_at(own, epoch)
        return records

    def records_of(self, ids: Array | None) -> Array:
        if ids is None:
            return super().records_of(None)
        found = [
            self._first_records[number] + self.parts[number].records_of(own)
            for number, _, own in self._among(self._first_ids, ids)
        ]
        return np.concatenate(found)


@opens(pb.Mix)
class MixReader(Joined):
    def __init__(self, source: pb.Mix, opening: Opening) -> None:
        parts = list(map(opening.part, source.sources))
        super().__init__("Mix", parts, source.fields, names_its_sources=True)
        sizes = [part.size for part in parts]
        self.size = source.size or checked_size(sum(sizes))
        weights: Sequence[float] = source.weights
        if all(tokens := [part.tokens_per_sample for part in parts]):
            # The weights are shares of the tokens, so shorter or emptier rows come more often.
            weights = [w * (tokens[0] / own) for w, own in zip(weights, tokens, strict=True)]
            self.tokens_per_sample = float(np.average(tokens, weights=weights))
        self._mixture = Mixture(sizes, weights, self.size)
        self._varies = list(map(varies, parts))
        self.fingerprint = digest(self.fingerprint.encode(), self._mixture.identity)

    def records_at(self, ids: Array, epoch: int) -> Array:
        drawn, records = self._mixture.draw(ids, epoch), np.empty(len(ids), np.int64)
        for number, rows in by_part(drawn.sources):
            part, first = self.parts[number], self._first_records[number]
            # Each pass over a part is one of its own epochs, so a mixture in it is used up too.
            for count, own in by_part(drawn.passes[rows] * self._varies[number]):
                records[rows[own]] = first + part.records_at(drawn.ids[rows[own]], count)
        return records


@opens(pb.Balance)
class BalanceReader(Wrapper):
    def __init__(self, source: pb.Balance, opening: Opening) -> None:
        super().__init__(part := opening.part(source.source))
        looked_at = opening.part_as_written(source.source, part)
        build = partial(_classes_of, looked_at, source.by, opening)
        found = kept_if_large(source, looked_at, opening, build, _INDEX_VERSION)
        self._members, self._firsts = found["members"], found["firsts"]
        sizes: Sequence[int] = found["counts"].tolist()
        self._mixture = Mixture(sizes, [1] * len(sizes), self.size)
        self.fingerprint = digest(b"balance", part.fingerprint.encode(), found["digest"].encode())
        self.left_out = [*self.left_out, *found["faults"]]

    def records_at(self, ids: Array, epoch: int) -> Array:
        drawn = self._mixture.draw(ids, epoch)
        return self.part.records_at(self._members[self._firsts[drawn.sources] + drawn.ids], epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self.part.records_of(None)


class EveryRecord(Wrapper):
    """Each sample that a mixture may give, once."""

    def __init__(self, part: Reader) -> None:
        super().__init__(part)
        self._records = part.records_of(None)
        self.size = len(self._records)

    def records_at(self, ids: Array, epoch: int) -> Array:
        records: Array = self._records[ids]
        return records


def _classes_of(reader: Reader, name: str, opening: Opening) -> Index:
    counts, members, unreadable, faults = groups_of(reader, name, opening)
    firsts = offsets_of(counts)[:-1]
    if unreadable is not None:
        counts, firsts = np.delete(counts, unreadable), np.delete(firsts, unreadable)
        if not len(counts):
            raise DataError(f"balance can read no sample's {name}; {': '.join(faults[0])}")
    arrays = {"counts": counts, "firsts": firsts, "members": members}
    return {**arrays, "digest": digest(*arrays.values()), "faults": faults}


def varies(reader: Reader) -> bool:
    """Whether its ids mean other samples in each epoch."""
    return isinstance(reader, MixReader | BalanceReader) or any(map(varies, reader.parts))
