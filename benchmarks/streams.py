"""Streams: starting and resuming on a terabyte, online packing, many parts, and tracing.

The store and the hosts are those of large.py. The large sets are links to one file.
"""

import contextlib
import itertools
import json
import logging
import os
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tokenizers

import feedline as fl
from common import DATA, DifferentWorkError, sized, spread, wait_until_quiet
from counting_store import COPIES
from large import run_in_lab

sources = fl.sources
LENGTH, ROWS, EOS, STEPS = sized(2048, 16), sized(32, 2), sized(50256, 0), sized(10**6, 1000)


def pages(size):
    """Texts of about 4 KB, as on the web, up to this many bytes. No two are alike."""
    rng = np.random.default_rng(0)
    lines = np.array((DATA / "text/wikitext2_valid.txt").read_text().split("\n"), object)
    lines = lines[[bool(each.strip()) for each in lines]]
    each = max(1, int(sized(4000, 200) / np.mean(list(map(len, lines)))))
    while size > 0:
        yield (page := "\n".join(rng.choice(lines, rng.integers(1, 2 * each + 1))))
        size -= len(page)


def write_pages(path, size):
    """In row groups of 1,000, as FineWeb has them."""
    options = {"row_group_size": 1000, "use_dictionary": False, "write_statistics": False}
    options["compression"] = "none"  # Or a terabyte would have more text than its name says.
    pyarrow.parquet.write_table(pa.table({"text": list(pages(size))}), path, **options)
    return path


def timed(work):
    wait_until_quiet()
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def starts(lab, rounds):
    def first_batch(state=None, skipped=0, is_indexed=False):
        def start():
            if state:
                loader.load_state_dict(state)
            return next(iter(loader))["tokens"].tolist()

        with (
            lab.host(is_indexed=is_indexed) as (_, address),
            fl.Loader(pipeline, ROWS, address=address) as loader,
        ):
            if skipped:
                start()
                _, seconds = timed(lambda: (loader.skip(skipped), start()))
                return loader.state_dict(), start(), seconds
            lab.store.counts()
            tokens, seconds = timed(start)
            return tokens, seconds, sum(fetched for _, fetched in lab.store.counts().values())

    file = write_pages(lab.root / "text.parquet", sized(200_000_000, 100_000))
    pattern, size = lab.links(f"text{COPIES}", file, sized(5000, 20))
    rows = sources.Packed(
        sources.Table(pattern), LENGTH, tokenizer=lab.tokenizer, eos=EOS, online=True
    )
    pipeline, found = fl.Pipeline(rows), {}
    found["The first batch, with no index"] = [first_batch()[1:] for _ in range(rounds)]
    lab.index(rows)
    state, expected, seconds = first_batch(skipped=STEPS, is_indexed=True)
    resumes = [first_batch(state) for _ in range(rounds)]
    if any(tokens != expected for tokens, *_ in resumes):
        raise DifferentWorkError("a host with no index resumed at other rows")
    found[f"A resume at step {STEPS:,} on a new host, with no index"] = [r[1:] for r in resumes]
    print(f"| Online, from {size / 1e9:,.0f} GB of text | Seconds | Fetched, MB |\n|---|---|---|")
    for name, runs in found.items():
        times, fetched = zip(*runs, strict=True)
        print(f"| {name} | {spread(times, '{:.1f}')} | {max(fetched) / 1e6:,.0f} |")
    print(f"| The batch after a skip of {STEPS:,} steps, with an index | {seconds:.1f} | |")


def contenders(lab, folder):
    """Each goes once through the files, and gives how many tokens it has had."""
    import datasets
    import grain
    import transformers
    import zephon

    paths, library = sorted(map(str, folder.iterdir())), tokenizers.Tokenizer.from_file
    texts = [
        each for path in paths for each in pyarrow.parquet.read_table(path)["text"].to_pylist()
    ]
    fast = transformers.PreTrainedTokenizerFast(tokenizer_file=str(lab.tokenizer))
    fast.eos_token = fast.convert_ids_to_tokens(EOS)

    def counted(batches):
        return sum(np.size(each) for each in batches)

    def alone():
        encode = library(str(lab.tokenizer)).encode_batch_fast
        runs = (texts[first : first + 16] for first in range(0, len(texts), 16))
        return sum(len(each.ids) + 1 for run in runs for each in encode(run))

    def with_feedline(address, files=folder / "*.parquet", steps=None):
        table = sources.Table(files)
        rows = sources.Packed(table, LENGTH, tokenizer=lab.tokenizer, eos=EOS, online=True)
        with fl.Loader(fl.Pipeline(rows), ROWS, address=address) as loader:
            batches = itertools.islice(loader, steps or total // (ROWS * LENGTH))
            return counted(batch["tokens"] for batch in batches)

    def with_datasets():
        def packed(batch):
            tokens = [t for each in encode(batch["text"]) for t in (*each.ids, EOS)]
            return {"tokens": np.reshape(tokens[: len(tokens) // LENGTH * LENGTH], (-1, LENGTH))}

        encode = library(str(lab.tokenizer)).encode_batch_fast
        options = {"split": "train", "streaming": True, "cache_dir": str(lab.root / "datasets")}
        data = datasets.load_dataset("parquet", data_files=paths, **options).shuffle(
            0, buffer_size=1000
        )
        data = data.map(packed, batched=True, remove_columns=["text"])
        return counted(np.array(batch["tokens"]) for batch in data.iter(ROWS))

    def with_grain():
        def encoded(row):
            return {"tokens": np.array([*encode([row["text"]])[0].ids, EOS])}

        encode, more = library(str(lab.tokenizer)).encode_batch_fast, grain.experimental
        files = grain.MapDataset.source(paths).shuffle(0).map(more.ParquetIterDataset)
        data = more.InterleaveIterDataset(files, cycle_length=16).map(encoded)
        data = more.ConcatThenSplitIterDataset(data, length_struct={"tokens": LENGTH})
        return counted(batch["tokens"] for batch in data.batch(ROWS))

    def with_zephon():
        work = zephon.StaticMixtureWorkSource(
            [zephon.Dataset.from_path("text", str(folder))],
            {"text": 1.0},
            chunk_size=sized(1024, 4),
        )
        options = {"field": "text", "add_attention_mask": False, "special_tokens": "eos"}
        data = zephon.Pipeline(work).tokenize(fast, **options).pack_flat(LENGTH, algorithm="wrap")
        return counted(batch.to_training(dtype=np.int64)["input_ids"] for batch in data.batch(ROWS))

    logging.getLogger("zephon").setLevel(logging.ERROR)
    total = alone()
    peers = {"Hugging Face's streaming": with_datasets, "Grain": with_grain, "Zephon": with_zephon}
    return total, with_feedline, {"The tokenizer alone": alone, **peers}


def tokenizing(lab, rounds):
    """The trainer, the worker and each peer have the same one core. Opening the files counts."""
    (folder := lab.root / "pages").mkdir()
    every = pyarrow.parquet.read_table(
        write_pages(lab.root / "all.parquet", sized(40_000_000, 60_000))
    )
    for number, rows in enumerate(np.array_split(np.arange(len(every)), sized(8, 2))):
        pyarrow.parquet.write_table(
            every.take(rows), folder / f"{number}.parquet", row_group_size=1000
        )
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    cores = os.sched_getaffinity(0)
    pin({min(cores)})
    total, ours, others = contenders(lab, folder)
    other = write_pages(lab.root / "other.parquet", 1000)
    rates = {name: [] for name in ("Feedline", *others)}
    for _, name in itertools.product(range(rounds), rates):
        if name == "Feedline":
            with lab.host() as (_, address):
                ours(address, other, 1)  # The peers have their modules imported too.
                count, seconds = timed(lambda address=address: ours(address))
        else:
            count, seconds = timed(others[name])
        if not 0.95 * total <= count <= total + ROWS * LENGTH:
            raise DifferentWorkError(f"{name} gave {count} tokens, and the files have {total}")
        rates[name].append(count / seconds)
    pin(cores)
    print("| On one core | Tokens/s | Feedline against it |\n|---|---|---|")
    for name, own in rates.items():
        leads = np.divide(rates["Feedline"], own)
        print(f"| {name} | {spread(own)} | {spread(leads, '{:.2f}') * (name != 'Feedline')} |")


def pin(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def token_file(path, count, seed=0):
    tokens = np.random.default_rng(seed).integers(1, 50_000, count, np.uint16)
    (tokens * (tokens % 1000 > 0)).tofile(path)
    return path


def many_parts(lab, rounds):
    def rate_of(loader):
        count = sized(4000, 2)
        sum(1 for _ in itertools.islice(loader, count // 4))
        began = time.perf_counter()
        return sum(len(b.ids) for b in itertools.islice(loader, count)) / (
            time.perf_counter() - began
        )

    paths = [
        token_file(lab.root / f"{n}.bin", sized(4 << 20, 999), n) for n in range(sized(100, 3))
    ]
    print(f"| Rows of {LENGTH:,} | One file, rows/s | A Stream of {len(paths)} | Against the one |")
    print("|---|---|---|---|")
    with lab.host() as (_, address):
        for name, seed in {"Documents shuffled": 0, "As stored": None}.items():
            files = {p.stem: sources.TokenFile(p, "uint16", eos=0) for p in paths}
            parts = {n: sources.Packed(each, LENGTH, seed=seed) for n, each in files.items()}
            with (
                fl.Loader(fl.Pipeline(sources.Stream(parts["0"])), ROWS, address=address) as one,
                fl.Loader(fl.Pipeline(sources.Stream(parts)), ROWS, address=address) as every,
            ):
                rates = [[rate_of(each.stream()) for each in (one, every)] for _ in range(rounds)]
            single, joined = np.transpose(rates)
            share = spread(joined / single, "{:.2f}")
            print(f"| {name} | {spread(single)} | {spread(joined)} | {share} |")


def tracing(lab, rounds):
    def trace(*flags):
        command = [
            sys.executable,
            "-m",
            "feedline_server",
            "trace",
            path,
            f"--state={saved}",
            "--json",
        ]
        variables = os.environ | {"FEEDLINE_SHARED_INDEX": str(lab.bucket / "index")}
        return json.loads(subprocess.check_output([*command, *flags], env=variables))

    file, count, parts = token_file(lab.root / "a.bin", sized(50 << 20, 9999)), sized(200, 2), {}
    for seed, name in enumerate(["web", "code"]):
        files = sources.TokenFile(lab.links(f"{name}{COPIES}", file, count)[0], "uint16", eos=0)
        parts[name] = sources.Packed(files, LENGTH, seed=seed, by_blocks=True)
    pipeline = fl.Pipeline(sources.Stream(parts, {"web": 3, "code": 1}))
    pipeline.save(path := lab.root / "run.yaml")
    lab.index(pipeline.source)
    size, saved, times = sized(1000, 4), lab.root / "state.json", []
    with (
        lab.host(is_indexed=True) as (_, address),
        fl.Loader(
            pipeline, global_batch_size=size, rank=0, world_size=size, address=address
        ) as loader,
    ):
        next(iter(loader))
        for _ in range(rounds):
            batch, skipping = timed(lambda: (loader.skip(STEPS), next(iter(loader)))[1])
            saved.write_text(json.dumps(loader.state_dict()))
            (origin, *_), step = loader.origins(batch)[0], f"--step={batch.step}"
            listed, listing = timed(lambda step=step: trace(step))
            found, finding = timed(lambda at=origin: trace(f"--find={at.path}:{at.row}"))
            is_listed = listed["rows"][0]["origins"][0] == origin._asdict()
            if not is_listed or batch.step not in [each["step"] for each in found["steps"]]:
                raise DifferentWorkError("the trace and the Loader disagree")
            times.append([skipping, listing, finding])
    names = f"The batch after a skip of {STEPS:,} steps", "`trace --step`", "`trace --find`"
    print(f"| In a run of {size * STEPS:,} rows or more | Seconds |\n|---|---|")
    for name, own in zip(names, np.transpose(times), strict=True):
        print(f"| {name} | {spread(own, '{:.2f}')} |")


if __name__ == "__main__":
    run_in_lab(__doc__, starts, tokenizing, many_parts, tracing)
