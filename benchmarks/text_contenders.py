"""One loader of text or of a table, timed whenever text.py asks. Each yields batches for ever."""

import json
import os
from pathlib import Path

import numpy as np

from common import BATCH, as_array, sized
from contenders import CORES, answer, seen_as
from interfaces import batches_of

LENGTH, EOS = 2048, 50256


def for_ever(batches):
    while True:
        yield from batches


def packed_fields(batch):
    names = "tokens", "segments", "positions"
    if hasattr(batch, "keys"):
        return {name: batch[name] for name in names}
    return dict(zip(names, batch if isinstance(batch, list | tuple) else [batch], strict=False))


@seen_as(packed_fields)
def packed(path):
    import feedline as fl

    rows = fl.sources.Packed(fl.sources.TokenFile(path, eos=EOS), LENGTH)
    return batches_of(fl.Pipeline(rows), BATCH)


def with_segments(tokens):
    """What `Packed` gives, for a whole batch at once."""
    is_first = np.ones(tokens.shape, bool)
    np.equal(tokens[:, :-1], EOS, out=is_first[:, 1:])
    firsts = np.flatnonzero(is_first).astype(np.int32)
    lengths = np.diff(firsts, append=tokens.size)
    numbers = np.arange(len(firsts), dtype=np.int32)
    numbers += 1 - numbers[firsts % LENGTH == 0][firsts // LENGTH]
    positions = np.arange(tokens.size, dtype=np.int32) - firsts.repeat(lengths)
    return tokens, numbers.repeat(lengths).reshape(tokens.shape), positions.reshape(tokens.shape)


def finishing(fields):
    return with_segments if fields == "all" else np.asarray


class Rows:
    """As nanoGPT reads its file. It shuffles the rows, but not the documents."""

    def __init__(self, path):
        self.path, self.tokens = path, None

    def __len__(self):
        return os.path.getsize(self.path) // 2 // LENGTH

    def __getitem__(self, row):
        if self.tokens is None:
            self.tokens = np.asarray(np.memmap(self.path, np.uint16, "r"))
        return self.tokens[row * LENGTH : (row + 1) * LENGTH]


@seen_as(packed_fields)
def memmap(path, fields, workers):
    import torch

    def collate(rows):
        return torch.utils.data.default_convert(finishing(fields)(np.array(rows, np.int64)))

    options = {"num_workers": int(workers), "persistent_workers": int(workers) > 0}
    yield from for_ever(
        torch.utils.data.DataLoader(
            Rows(path), BATCH, True, collate_fn=collate, drop_last=True, **options
        )
    )


class WideRows(Rows):
    def __getitem__(self, row):
        return super().__getitem__(row).astype(np.int64)


@seen_as(packed_fields)
def memmap_as_usual(path):
    """With torch's own collation."""
    import torch

    yield from for_ever(torch.utils.data.DataLoader(WideRows(path), BATCH, True, drop_last=True))


@seen_as(packed_fields)
def grain_rows(path, fields, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = grain.MapDataset.source(Rows(path)).shuffle(0).repeat()
    batches = rows.batch(BATCH, batch_fn=lambda rows: finishing(fields)(np.array(rows, np.int64)))
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    yield from batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=int(workers)))


@seen_as(packed_fields)
def litdata_rows(path, fields, workers):
    import litdata
    import torch
    from litdata.streaming import Cache

    def collate(rows):
        return torch.utils.data.default_convert(finishing(fields)(np.array(rows, np.int64)))

    if not os.path.exists(folder := f"{path}.litdata"):
        os.mkdir(folder)
        chunks = Cache(folder, chunk_bytes="64MB", item_loader=litdata.TokensLoader())
        pieces = np.array_split(np.memmap(path, np.uint16, "r"), sized(1000, 4))
        for number, piece in enumerate(pieces):
            chunks[number] = np.array(piece)
        chunks.done()
        chunks.merge()
    rows = litdata.StreamingDataset(folder, item_loader=litdata.TokensLoader(LENGTH), shuffle=True)
    options = {"num_workers": int(workers), "collate_fn": collate, "drop_last": True}
    yield from for_ever(litdata.StreamingDataLoader(rows, batch_size=BATCH, **options))


@seen_as(lambda batch: {"tokens": [each.astype(np.int64) for each in batch["tokens"]]})
def tokenized(path, tokenizer):
    import feedline as fl

    pipeline = fl.Pipeline(fl.sources.Table(path), [fl.ops.Tokenize(tokenizer)])
    return batches_of(pipeline, BATCH)


@seen_as(lambda batch: {"tokens": [np.array(each.ids, np.int64) for each in batch]})
def encode_batch(path, tokenizer):
    """The texts are in memory already, and the tokens stay in the library's objects."""
    import tokenizers

    encoder = tokenizers.Tokenizer.from_file(tokenizer)
    encoder = encoder.compile() if hasattr(encoder, "compile") else encoder  # From version 1.
    texts = [json.loads(line)["text"] for line in Path(path).read_text().splitlines()]
    for first in for_ever(range(0, len(texts) - BATCH + 1, BATCH)):
        yield encoder.encode_batch(texts[first : first + BATCH])


@seen_as(lambda batch: {"rows": np.column_stack(list(batch.values()))})
def table(path):
    import feedline as fl

    return batches_of(fl.Pipeline(fl.sources.Parquet(path)), BATCH)


@seen_as(lambda batch: {"rows": batch})
def arrays(path, workers):
    """The whole table is one tensor in memory, and each batch is gathered from it in one call."""
    import pyarrow.parquet
    import torch
    from torch.utils import data

    rows = torch.from_numpy(np.column_stack(pyarrow.parquet.read_table(path).columns))
    batches = data.BatchSampler(data.RandomSampler(rows), BATCH, drop_last=True)
    options = {"num_workers": int(workers), "persistent_workers": int(workers) > 0}
    yield from for_ever(data.DataLoader(rows, None, sampler=batches, **options))


@seen_as(lambda batch: {"rows": np.column_stack(list(map(as_array, batch.columns)))})
def pyarrow_in_order(path, threads):
    import pyarrow.parquet

    pyarrow.set_cpu_count(CORES)
    while True:
        yield from pyarrow.parquet.ParquetFile(path).iter_batches(BATCH, use_threads=threads == "1")


def start(name, *arguments):
    return globals()[name], globals()[name](*arguments)


if __name__ == "__main__":
    answer(start)
