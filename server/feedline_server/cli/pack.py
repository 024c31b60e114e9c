"""`feedline pack`."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import click
import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import track

import feedline as fl
from feedline.wire.urls import EVERYWHERE
from feedline_server.cli.target import warn
from feedline_server.system.cores import available_threads

_AT_ONCE = 256


@click.command()
@click.argument("source")
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--root", help="What a list's paths start from. By default its folder.")
@click.option("--exclude", multiple=True, help="A pattern of what a folder's samples leave out.")
@click.option("--detection", is_flag=True, help="The list has MXNet's detection labels.")
@click.option("--resize", type=click.IntRange(1, 65535), help="Encode again, with this short side.")
@click.option("--quality", type=click.IntRange(1, 100), default=95, help="For --resize.")
@click.option("--shuffle", is_flag=True, help="For readers that shuffle only nearby records.")
@click.option("--force", is_flag=True, help="Replace an existing output.")
def pack(
    source: str,
    output: Path | None,
    root: str | None,
    exclude: tuple[str, ...],
    detection: bool,
    resize: int | None,
    quality: int,
    shuffle: bool,
    force: bool,
) -> None:
    """Pack a folder of classes, or a .lst, into OUTPUT.rec and OUTPUT.idx."""
    # Slow, and only needed here.
    from feedline_server.codecs.decode import decode_whole
    from feedline_server.codecs.images import inspect_one
    from feedline_server.codecs.libraries import BadImageError
    from feedline_server.engine.opening import open_reader
    from feedline_server.sources.formats import image_list, recordio
    from feedline_server.storage import text
    from feedline_server.storage.storage import Storage, as_data_errors
    from feedline_server.types.base import rows_of

    base = str(output or Path(source.rstrip("/")).stem).removesuffix(".rec")
    rec, idx = Path(f"{base}.rec"), Path(f"{base}.idx")
    if not force and (rec.exists() or idx.exists()):
        raise click.ClickException(f"{rec} or its .idx exists; pass --force to replace it")
    is_list = os.path.isfile(source) or source.lower().endswith(".lst")
    described = (
        fl.sources.ImageList(source, root, detection)
        if is_list
        else fl.sources.ImageFolder(source, exclude=exclude)
    )
    storage, message = Storage(EVERYWHERE), fl.Pipeline(described).to_proto().source
    try:
        reader = open_reader(message, storage)
    except fl.DataError as error:
        if "exclude=" not in str(error):
            raise
        raise fl.DataError(f"{error}. Here, give each of those with --exclude") from None
    lines = (
        [image_list.parse_line(line) for _, line in text.lines(storage, message.image_list.lst)]
        if is_list
        else []
    )
    whole = [
        x for _, labels, _ in lines for x in labels if x.is_integer() and float(np.float32(x)) != x
    ]
    lost = [
        f"float32 cannot hold {len(whole)} labels: {x:.0f} becomes {np.float32(x):.0f}"
        for x in whole[:1]
    ]
    warn([*reader.info.warnings, *lost])
    keys = [int(key) for key, _, _ in lines]
    if len(set(keys)) < reader.info.size or min(keys) < 0 or max(keys) >= 1 << 63:
        keys = list(range(reader.info.size))  # MXNet would lose the records that share a key.

    def record(number: int) -> bytes:
        with as_data_errors():
            samples = reader.read(np.array([number]))
        try:
            if samples.failures:
                raise BadImageError(samples.failures[0])
            image = inspect_one(data := rows_of(samples.columns["image"])[0].tobytes())
            if resize:
                pixels = Image.fromarray(decode_whole(image, 0))
                size = [resize * side // min(pixels.size) for side in pixels.size]
                small = pixels.resize((size[0], size[1]), Image.Resampling.BILINEAR)
                small.save(stream := io.BytesIO(), "JPEG", quality=quality)
                data = stream.getvalue()
            label = lines[number][1] if lines else np.ravel(samples.columns["label"]).tolist()
            return recordio.encode(keys[number], label, data)
        except (BadImageError, ValueError) as error:
            raise fl.SampleError(
                reader.name(number), str(error), number, "Repair or remove it"
            ) from None

    order = (
        np.random.default_rng(0).permutation(reader.info.size)
        if shuffle
        else np.arange(reader.info.size)
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with (
        _whole_or_absent(rec, idx) as (records, offsets),
        ThreadPoolExecutor(available_threads()) as pool,
    ):
        parts = np.split(order, range(_AT_ONCE, len(order), _AT_ONCE))
        made = (data for part in parts for data in pool.map(record, part.tolist()))
        for number, data in track(
            zip(order, made, strict=True), "packing", len(order), console=Console(stderr=True)
        ):
            offsets.write(b"%d\t%d\n" % (keys[number], records.tell()))
            records.write(data)
    click.echo(f"{reader.info.size} records in {rec}")


@contextlib.contextmanager
def _whole_or_absent(rec: Path, idx: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    try:
        with tempfile.TemporaryDirectory(prefix=".packing-", dir=rec.parent) as folder:
            with (
                open(Path(folder, "rec"), "wb") as records,
                open(Path(folder, "idx"), "wb") as offsets,
            ):
                yield records, offsets
                for file in (records, offsets):
                    file.flush()
                    os.fsync(file.fileno())
            idx.unlink(missing_ok=True)  # An old .idx must never stand beside a new .rec.
            Path(folder, "rec").replace(rec)
            Path(folder, "idx").replace(idx)
    except OSError as error:
        raise click.ClickException(f"cannot write {rec}: {error.strerror}") from None
