"""Where a stream's packets lie, so that a run of them can be decoded without opening the file.

Most containers keep a packet's bytes in one piece. MPEG-TS cuts them up, but can be read from any
of its own packets on.
"""

from __future__ import annotations

import array
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs import ffmpeg
from feedline_server.storage.long_files import Data, Range

# A container's own header before a packet's bytes is no longer than this.
_LONGEST_LEAD = 64
# Of the tables that an MPEG-TS begins with.
_LONGEST_HEAD = 16 << 10
_SETTINGS = {
    "video": ("width", "height", "colorspace", "color_range", "color_primaries", "color_trc"),
    "audio": ("sample_rate",),
}


class Listing:
    """It is given a stream's packets in turn. With no `data`, their stated places are trusted."""

    def __init__(self, stream: Any, data: Data | None) -> None:
        self._data, self._is_cut_up = data, stream.container.format.name == "mpegts"
        self._starts, self._sizes, self.is_usable = array.array("q"), array.array("i"), True
        decoder = stream.codec_context
        self._extradata = decoder.extradata or b""
        self.coding: dict[str, Any] = {
            "name": decoder.name,
            "kind": stream.type,
            "tag": decoder.codec_tag if stream.type == "video" else "",
            "settings": {name: int(getattr(decoder, name)) for name in _SETTINGS[stream.type]},
            "options": dict(ffmpeg.DECODING),
        }
        if stream.type == "audio":
            self.coding["settings"]["layout"] = decoder.layout.name
        elif hasattr(decoder, "reorder_depth"):
            self.coding["settings"]["reorder_depth"] = decoder.reorder_depth

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, packet: Any) -> Any:
        """Gives it back."""
        start = -1 if packet.pos is None else packet.pos
        # A decoder that begins later would miss such a change.
        self.is_usable &= not (len(self) and packet.has_sidedata("new_extradata"))
        if self.is_usable and self._data is not None and not self._is_cut_up:
            near = self._data[start : start + packet.size + _LONGEST_LEAD] if start >= 0 else b""
            lead = 0 if near.startswith(packet) else near.find(packet)
            start, self.is_usable = start + lead, lead >= 0
        self._starts.append(start)
        self._sizes.append(packet.size)
        return packet

    def index(self) -> dict[str, Array]:
        """Empty if runs of this stream cannot be read alone."""
        if not (self.is_usable and len(self) and self._starts[0] >= 0):
            return {}
        head = self._starts[0] * (self._starts[0] <= _LONGEST_HEAD) if self._is_cut_up else None
        return {
            "starts": np.array(self._starts, np.int64),
            "sizes": np.array(self._sizes, np.int32),
            "coding": np.frombuffer(json.dumps(self.coding | {"head": head}).encode(), np.uint8),
            "extradata": np.frombuffer(self._extradata, np.uint8),
        }


class Run(NamedTuple):
    """Packets that follow each other."""

    # The number of the first in its stream.
    first: int
    starts: list[int]
    sizes: list[int]
    # For MPEG-TS: the bytes that hold them, and how many other packets come first there.
    extent: Range | None = None
    skipped: int = 0


class Runs(NamedTuple):
    """All that a process needs to decode some runs of a stream."""

    coding: dict[str, Any]
    extradata: bytes
    runs: list[Run]

    @classmethod
    def of(cls, index: Mapping[str, Array], size: int, wanted: Sequence[Range]) -> Runs:
        """`wanted` has each run's first packet and its stop. `size` is the file's."""
        coding, starts, runs = json.loads(index["coding"].tobytes()), index["starts"], []
        for first, stop in wanted:
            run = Run(first, starts[first:stop].tolist(), index["sizes"][first:stop].tolist())
            if coding["head"] is not None:  # A packet that shares its place with another has none.
                before, after = first, stop
                while before and (starts[before] < 0 or starts[before] == starts[before - 1]):
                    before -= 1
                while after < len(starts) and starts[after] <= max(run.starts):
                    after += 1
                end = int(starts[after]) if after < len(starts) else size
                run = run._replace(extent=(int(starts[before]), end), skipped=first - before)
            runs.append(run)
        return cls(coding, index["extradata"].tobytes(), runs)

    def ranges(self) -> list[Range]:
        if (head := self.coding["head"]) is not None:
            return [(0, head), *(run.extent for run in self.runs if run.extent)]
        return [(a, a + n) for run in self.runs for a, n in zip(run.starts, run.sizes, strict=True)]

    def decoder(self) -> Any:
        decoder = ffmpeg.library(self.coding["kind"]).CodecContext.create(self.coding["name"], "r")
        for name, value in self.coding["settings"].items():
            setattr(decoder, name, value)
        if len(tag := self.coding["tag"]) == 4 and tag.isascii() and tag.isprintable():
            decoder.codec_tag = tag
        decoder.extradata, decoder.thread_count = self.extradata or None, 1
        decoder.options = dict(self.coding["options"])
        return decoder

    def packets(self, data: Data, run: Run) -> Iterator[Any]:
        """Each has its number for its time. They stop early if the file is not as it was listed."""
        av = ffmpeg.library(self.coding["kind"])
        found = self._demuxed(data, *run.extent) if run.extent else _read(data, run)
        for number, payload in enumerate(found, -run.skipped):
            if number >= len(run.sizes) or (number >= 0 and len(payload) != run.sizes[number]):
                return
            if number >= 0:
                # One that is made with a size has the zeros after it that decoders rely on.
                (packet := av.Packet(len(payload))).update(payload)
                packet.pts, packet.is_keyframe = run.first + number, not number
                yield packet

    def _demuxed(self, data: Data, start: int, stop: int) -> Iterator[bytes]:
        part, probing = data[: self.coding["head"]] + data[start:stop], ffmpeg.WITHOUT_FRAMES
        with ffmpeg.opened(part, self.coding["kind"], probing, "mpegts") as stream:
            yield from (bytes(each) for each in stream.container.demux(stream) if each.size)


def _read(data: Data, run: Run) -> Iterator[bytes]:
    return (data[a : a + n] for a, n in zip(run.starts, run.sizes, strict=True))
