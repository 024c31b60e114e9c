"""What a source knows of its images: labels, or boxes. Both are kept as an index's arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline_server.sources.base import (
    Reader,
    Samples,
    run_lengths,
    runs,
    typed_labels,
)
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
from feedline_server.types.base import Encoding, Schema, field_of, file_field, schema_of
from feedline_server.types.boxes import Boxes, PerBox
from feedline_server.types.image import Image

_LABELS = ("label", "boxes", "classes", "iscrowd")


def label_index(values: Array, counts: Array, scalar: bool) -> Index:
    """`values` holds `counts[i]` labels for sample i."""
    values = typed_labels(values)
    if (counts != counts[0]).any():
        return {"offsets": offsets_of(counts), "label": values}
    return {"label": values if scalar else values.reshape(len(counts), -1)}


def parse_detection(label: Sequence[float] | Array) -> Array:
    """The rows of class, x0, y0, x1 and y1 in one of MXNet's detection labels."""
    numbers = np.asarray(label, np.float32)
    head, width = numbers[:2].tolist() if len(numbers) >= 2 else (0.0, 0.0)
    sound = head.is_integer() and width.is_integer() and 2 <= head <= len(numbers) and width >= 5
    if not sound or (len(numbers) - head) % width:
        raise ValueError(
            "a detection label must begin with the length of its header (2 or more) and of each "
            "box (5 or more), and whole boxes must follow the header"
        )
    rows = numbers[int(head) :].reshape(-1, int(width))[:, :5]
    rows = rows[~(rows[:, 0] < 0)]  # A negative class only pads.
    if not np.isfinite(rows).all() or (rows[:, 0] % 1).any():
        raise ValueError("a box's class must be a whole number, and its corners finite")
    if np.abs(rows[:, 1:]).max(initial=0) > 2:
        raise ValueError("a box's corners must be shares of the image's sides, from 0 to 1")
    return rows


def detection_index(parsed: Sequence[Array]) -> Index:
    rows = np.concatenate(parsed)
    return {
        "offsets": offsets_of(np.array([len(each) for each in parsed])),
        "boxes": rows[:, 1:].copy(),
        "classes": rows[:, 0].astype(np.int64),
        "relative_boxes": True,
    }


class LabelledImages(Reader):
    """Gives the fields of an index that the functions above, or the COCO reader, made."""

    _index: Index

    def lengths(self, name: str, records: Array) -> Array:
        return run_lengths(self._index["offsets"], records)

    def _labelled_schema(self) -> Schema:
        index, fields = self._index, [file_field("image", Image())]
        for name in filter(index.__contains__, _LABELS):
            dtype, shape = index[name].dtype, index[name].shape[1:]
            if name == "label":
                fields.append(field_of(name, dtype, (-1,) if "offsets" in index else shape))
            elif name == "boxes":
                encoding = Encoding.SHARES if index.get("relative_boxes") else Encoding.ANNOTATED
                fields.append(field_of(name, dtype, (-1, 4), Boxes(), encoding=encoding))
            else:
                fields.append(field_of(name, dtype, (-1,), PerBox(follows="boxes")))
        return schema_of(fields)

    def _labelled(self, records: Array, images: Blobs) -> Samples:
        index, samples = self._index, Samples({"image": images})
        if "offsets" in index:
            for name in filter(index.__contains__, _LABELS):
                samples.columns[name] = self._of_boxes(name, records)
        elif "label" in index:
            samples.columns["label"] = index["label"][records]
        return samples

    def _of_boxes(self, name: str, records: Array) -> Ragged:
        """An array of the index that has a run of entries for each sample."""
        chosen, lengths = runs(self._index["offsets"], records)
        values = self._index[name][chosen]
        shapes = np.column_stack([lengths, np.tile(values.shape[1:], (len(records), 1))])
        return Ragged(values.ravel(), shapes.astype(np.int64))

    def _label_arrays(self) -> list[Array]:
        names = ("label", "offsets", "boxes", "classes", "iscrowd")
        return [self._index[name] for name in names if name in self._index]
