"""One file for each format of data set."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.sources.base import Reader
from feedline_server.sources.coco import CocoReader
from feedline_server.sources.image_folder import open_image_folder
from feedline_server.sources.image_list import open_image_list
from feedline_server.sources.image_masks import ImageMasksReader
from feedline_server.sources.libsvm import LibSVMReader
from feedline_server.sources.parquet import ParquetReader
from feedline_server.sources.recordio import RecordIOReader
from feedline_server.sources.text_lines import TextLinesReader
from feedline_server.sources.webdataset import WebDatasetReader
from feedline_server.storage.seeks import SeekIndex
from feedline_server.storage.storage import Storage, as_data_errors

_OPENERS: dict[type, Callable[[Any, Storage], Reader]] = {
    pb.ImageFolder: open_image_folder,
    pb.ImageList: open_image_list,
    pb.RecordIO: RecordIOReader,
    pb.Coco: CocoReader,
    pb.ImageMasks: ImageMasksReader,
    pb.TextLines: TextLinesReader,
    pb.LibSVM: LibSVMReader,
    pb.WebDataset: WebDatasetReader,
    pb.Parquet: ParquetReader,
}


def open_reader(source: pb.Source, storage: Storage) -> Reader:
    member = member_of(source)
    with as_data_errors():
        reader = _OPENERS[type(member)](member, storage)
        if reader.read(np.empty(0, np.int64)).images is not None:
            place = member.ListFields()[0][1]  # Every source's first field is its path.
            reader.seeks = SeekIndex(place, reader.fingerprint, reader.stamp, reader.size)
    return reader
