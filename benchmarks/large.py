"""Data larger than a host, from a store that counts and adds 20 ms to each request.

The large sets are links to a few files. Each "host" is a new worker with an empty index folder.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
from huggingface_hub import hf_hub_download

import feedline as fl
from common import (
    BATCH,
    DATA,
    IS_TINY,
    PHOTOS,
    SIDE,
    DifferentWorkError,
    check_same_work,
    feedline,
    photographs,
    sized,
    spread,
    training_pipeline,
    wait_until_quiet,
    work_of,
)
from counting_store import COPIES, served

BUCKET, sources = "s3://bucket", fl.sources
GPT_2 = "openai-community/gpt2", "tokenizer.json"
HOSTS = sized(8, 2)


class Lab:
    def __init__(self, root, store):
        self.root, self.store, self._hosts = root, store, itertools.count()
        self.bucket = root / "bucket"
        given = DATA / "text/tokenizer.json" if IS_TINY else hf_hub_download(*GPT_2)
        self.tokenizer = shutil.copy(given, root / "tokenizer.json")

    def links(self, folder, file, count):
        (place := self.bucket / folder).mkdir()
        for number in range(count):
            os.link(file, place / f"{number:05}{file.suffix}")
        return f"{BUCKET}/{folder}/*{file.suffix}", count * file.stat().st_size

    def index(self, source, *flags):
        """Into the bucket's folder directly, with no delay."""
        fl.Pipeline(source).save(path := self.root / "pipeline.yaml")
        self.store.counts(delay=0)
        command = [sys.executable, "-m", "feedline_server", "index", path, *flags]
        variables = {"FEEDLINE_INDEX_DIR": str(self.root / f"host{next(self._hosts)}")}
        variables["FEEDLINE_SHARED_INDEX"] = str(self.bucket / "index")
        subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
        return self.store.counts()

    @contextlib.contextmanager
    def host(self, *flags, is_indexed=False):
        os.environ["FEEDLINE_INDEX_DIR"] = str(self.root / f"host{next(self._hosts)}")
        flags += (f"--shared-index={BUCKET}/index",) * is_indexed
        roots = f"--data-root={BUCKET}", f"--data-root={self.root}", f"--data-root={DATA}"
        with feedline("serve", "--listen=127.0.0.1:0", "--device=cpu", *roots, *flags) as started:
            yield started
        shutil.rmtree(os.environ["FEEDLINE_INDEX_DIR"], ignore_errors=True)


def image_rows(count):
    """Each with bytes of its own after the picture, or Parquet would store a repeat only once."""
    files = itertools.cycle([(Path(name).read_bytes(), n) for name, n in photographs(PHOTOS)])
    rows = zip(range(count), files, strict=False)
    return [(data + b"%d" % number, label) for number, (data, label) in rows]


def write_parquet(path, rows):
    """As Hugging Face writes images: 100 to a row group."""
    columns = {"image": [{"bytes": data, "path": None} for data, _ in rows]}
    kinds = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()}
    table = pa.table(columns | {"label": [label for _, label in rows]}, pa.schema(kinds))
    options = {"compression": "none", "use_dictionary": False, "write_statistics": ["label"]}
    pyarrow.parquet.write_table(table, path, row_group_size=sized(100, 4), **options)
    return path


def write_tar(path, rows):
    with tarfile.open(path, "w") as tar:
        for number, (data, label) in enumerate(rows):
            for suffix, member in ("jpg", data), ("cls", b"%d" % label):
                (info := tarfile.TarInfo(f"{number:06}.{suffix}")).size = len(member)
                tar.addfile(info, io.BytesIO(member))
    return path


def documents(count, first=0):
    lines = (DATA / "text/wikitext2_test_sentences.txt").read_text().splitlines()
    return [f"{n} {lines[n % len(lines)]}" for n in range(first, first + count)]


def memory_of(process):
    """The most that each of a server's processes has had resident, summed."""
    family = psutil.Process(process.pid).children(recursive=True)
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in family)
    return sum(int(each.split("VmHWM:")[1].split()[0]) for each in statuses) * 1024


def first_batches(lab, rounds):
    def measure(name, pipeline, size, is_indexed=False):
        seconds, shares, requests, memories = [], [], [], []
        for _ in range(rounds):
            with lab.host(is_indexed=is_indexed) as (process, address):
                wait_until_quiet(), lab.store.counts()
                began = time.perf_counter()
                with fl.Loader(pipeline, BATCH, address=address) as loader:
                    assert len(next(iter(loader)).ids) == BATCH
                    seconds.append(time.perf_counter() - began)
                    counts = np.sum([*lab.store.counts().values()], axis=0)
                    requests.append(counts[0]), shares.append(100 * counts[1] / size)
                    memories.append(memory_of(process) / 1e6)
        figures = spread(seconds, "{:.1f}"), f"{max(shares):.4f}%", max(requests), max(memories)
        print("| {} | {:,.0f} | {} | {} | {:,} | {:,.0f} |".format(name, size / 1e9, *figures))

    print("| First batch from | GB | Seconds | Of the bytes | Requests | Memory, MB |")
    print("|---" * 6 + "|", flush=True)
    files, shards = sized(2000, 3), sized(10_000, 20)
    table = write_parquet(lab.root / "a.parquet", image_rows(sized(4200, 32)))
    pattern, size = lab.links("images", table, files)
    measure(f"{files:,} Parquet files", training_pipeline(sources.Table(pattern), "uint8"), size)
    tokens = np.random.default_rng(0).integers(0, 50_000, sized(1 << 20, 1 << 14), np.uint16)
    np.tile(tokens * (tokens % 1000 > 0), sized(240, 2)).tofile(flat := lab.root / "a.bin")
    pattern, size = lab.links("flat", flat, files)
    rows = sources.Packed(sources.TokenFile(pattern, eos=0), 2048, seed=None)
    measure(f"{files:,} files of flat tokens", fl.Pipeline(rows), size)
    pattern, size = lab.links("tars", write_tar(lab.root / "a.tar", image_rows(2)), shards)
    lab.index(tars := sources.WebDataset(pattern))
    measure(f"{shards:,} indexed tars", training_pipeline(tars, "uint8"), size, True)
    count = sized(100_000, 200)
    texts = pa.table({"text": documents(count)})
    pyarrow.parquet.write_table(texts, path := lab.root / "b.parquet", row_group_size=10_000)
    pattern, size = lab.links(f"text{COPIES}", path, shards)
    rows = sources.Packed(
        sources.Table(pattern), sized(2048, 64), tokenizer=lab.tokenizer, eos=0, by_blocks=True
    )
    lab.index(rows)
    measure(f"{count * shards:,} packed documents", fl.Pipeline(rows), size, True)


def image_sets(lab):
    """In the bucket: as Parquet, and as tars, which are indexed."""
    if not (lab.bucket / "set").exists():
        (lab.bucket / "set").mkdir()
        rows, count = image_rows(sized(1000, 32)), sized(16, 2)
        for number in range(count):
            own = [(data + b"/%d" % number, label) for data, label in rows]
            write_parquet(lab.bucket / f"set/{number:02}.parquet", own)
            write_tar(lab.bucket / f"set/{number:02}.tar", own)
        lab.index(sources.WebDataset(f"{BUCKET}/set/*.tar"))
    return {"Parquet": (sources.Table, "parquet"), "Tars": (sources.WebDataset, "tar")}


def hosts(lab, rounds):
    print(f"| An epoch of {HOSTS} hosts | Fetched, against the data | Requests for a GB |")
    print("|---" * 3 + "|", flush=True)
    for name, (kind, suffix) in image_sets(lab).items():
        size, ids = sum(each.stat().st_size for each in lab.bucket.glob(f"set/*.{suffix}")), []
        pipeline = fl.Pipeline(kind(f"{BUCKET}/set/*.{suffix}"), [fl.ops.CenterCrop(8)])
        lab.store.counts()
        for rank in range(HOSTS):
            options = {"rank": rank, "world_size": HOSTS, "shuffle_block": "auto"}
            cache = f"--disk-cache-bytes={size // 10}"
            with (
                lab.host(cache, is_indexed=suffix == "tar") as (_, address),
                fl.Loader(pipeline, BATCH, address=address, **options) as loader,
            ):
                ids += [n for batch in loader for n in batch.ids.tolist()]
        if sorted(ids) != list(range(len(ids))):
            raise DifferentWorkError("the hosts did not have each sample once between them")
        requests, fetched = np.sum([*lab.store.counts().values()], axis=0)
        print(f"| {name} | {fetched / size:.2f} | {requests / size * 1e9:,.0f} |", flush=True)


def cropped(sample):
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    data = sample["image"]["bytes"] if isinstance(sample["image"], dict) else sample["image"]
    image = decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB")
    crop = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])
    return {"image": crop(image), "label": sample["label"]}


def peers(lab):
    """Gives the function that makes each, with an empty cache."""
    import datasets
    import litdata
    import torch
    from litdata.streaming import downloader
    from litdata.streaming.cache import Cache

    # The store has no TLS, and LitData has no setting to allow that.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    def with_litdata():
        options = {"cache_dir": tempfile.mkdtemp(dir=lab.root), "transform": cropped}
        options["storage_options"] = {"endpoint_url": lab.store.url}
        data = litdata.StreamingDataset(f"{BUCKET}/lit", shuffle=True, **options)
        return litdata.StreamingDataLoader(data, batch_size=BATCH, num_workers=2)

    def with_datasets():
        urls = [f"{lab.store.url}/bucket/set/{path.name}" for path in files]
        options = {"split": "train", "streaming": True, "cache_dir": str(lab.root / "datasets")}
        data = datasets.load_dataset("parquet", data_files=urls, **options).decode(False)
        data = data.shuffle(seed=0, buffer_size=sized(1000, 8)).map(cropped)
        return torch.utils.data.DataLoader(data, BATCH, num_workers=2)

    files = sorted(lab.bucket.glob("set/*.parquet"))
    chunks = Cache(str(lab.bucket / "lit"), chunk_bytes=sized("64MB", "100KB"))
    rows = (row for file in files for row in pyarrow.parquet.read_table(file).to_pylist())
    for number, row in enumerate(rows):
        chunks[number] = {"image": row["image"]["bytes"], "label": row["label"]}
    chunks.done(), chunks.merge()
    return {"LitData": with_litdata, "Hugging Face": with_datasets}


def rate_of(loader, expected=None):
    """Over one epoch, but for the wait for its first batch. Also gives what it delivers."""
    wait_until_quiet()
    batches = iter(loader)
    first = list(itertools.islice(batches, sized(8, 4)))
    began = time.perf_counter()
    count = sum(len(batch["label"]) for batch in batches)
    rate, total = count / (time.perf_counter() - began), count + BATCH * len(first)
    if total != (expected or total):
        raise DifferentWorkError(f"an epoch had {total} samples, not {expected}")
    return rate, total, work_of(first)


def rates(lab, rounds):
    def ours(kind, place, **options):
        pipeline = training_pipeline(kind(place), "uint8")
        with (
            lab.host(is_indexed=bool(options) and kind is sources.WebDataset) as (_, address),
            fl.Loader(pipeline, BATCH, address=address, **options) as loader,
        ):
            return rate_of(loader)

    sets, found = image_sets(lab), {}
    others = peers(lab)
    for _ in range(rounds):
        for name, (kind, suffix) in sets.items():
            rate, total, work = ours(kind, f"{BUCKET}/set/*.{suffix}", shuffle_block="auto")
            found.setdefault(name, []).append(rate)
            found.setdefault(f"{name} on disk", []).append(
                ours(kind, f"{lab.bucket}/set/*.{suffix}")[0]
            )
        for name, make in others.items():
            rate, _, theirs = rate_of(make(), total)
            check_same_work(name, work, theirs)
            found.setdefault(name, []).append(rate)
    best = np.max([found[name] for name in others], axis=0)
    print("| From the store | Images/s | Against the disk | Against the faster peer |")
    print("|---" * 4 + "|")
    for name in (*sets, *others):
        own = np.array(found[name])
        ratios = [own / found[f"{name} on disk"], own / best] if name in sets else []
        shown = [spread(each, "{:.2f}") for each in ratios] or ["", ""]
        print(f"| {name} | {spread(own)} | {' | '.join(shown)} |", flush=True)


def tokenizing(lab, rounds):
    """By the text that is fetched, since a host fetches text only to tokenize it."""

    def write(numbers):
        for number in numbers:
            lines = (json.dumps({"text": each}) for each in documents(count, number * count))
            (lab.bucket / f"corpus/{number:03}.jsonl").write_text("\n".join(lines))

    def passes():
        counts = [lab.index(rows, f"--part={n}/{HOSTS}") for n in range(HOSTS)]
        for rank in range(HOSTS):
            with (
                lab.host(is_indexed=True) as (_, address),
                fl.Loader(
                    fl.Pipeline(rows), 8, rank=rank, world_size=HOSTS, address=address
                ) as loader,
            ):
                next(iter(loader))
        fetched = sum(each.get("corpus", [0, 0])[1] for each in [*counts, lab.store.counts()])
        return f"{fetched / size:.3f}"

    (lab.bucket / "corpus").mkdir()
    shards, count = sized(100, 2), sized(1000, 50)
    write(range(shards))
    size = sum(each.stat().st_size for each in lab.bucket.glob("corpus/*"))
    table = sources.Table(f"{BUCKET}/corpus/*.jsonl")
    rows = sources.Packed(table, 128, tokenizer=lab.tokenizer, eos=0, by_blocks=True)
    first = passes()
    write([shards])
    print(f"| Passes over the text, for {HOSTS} hosts | After one more shard in {shards} |")
    print(f"|---|---|\n| {first} | {passes()} |", flush=True)


def accuracy(lab, rounds):
    """Softmax regression by plain SGD, on scikit-learn's digits with noise, stored by class."""
    from sklearn.datasets import load_digits

    def score(seed, **options):
        weights = np.zeros((65, 10))
        with fl.Loader(pipeline, 32, seed=seed, address=address, **options) as loader:
            for step, batch in enumerate(batch for _ in range(2) for batch in loader):
                chances = np.exp(logits := batch["x"] @ weights)
                errors = chances / chances.sum(axis=1, keepdims=True) - np.eye(10)[batch["y"]]
                weights -= (
                    0.2 * (1 - step / (2 * len(loader))) * batch["x"].T @ errors / len(logits)
                )
        return 100 * np.mean((test[0] @ weights).argmax(axis=1) == test[1])

    def noisy(rows, copies):
        rows = np.repeat(rows[np.argsort(labels[rows], kind="stable")], copies)
        pixels = digits[rows] / 16 + random.normal(0, 0.3, (len(rows), 64))
        return np.column_stack([pixels, np.ones(len(rows))]).astype(np.float32), labels[rows]

    (digits, labels), random = load_digits(return_X_y=True), np.random.default_rng(0)
    order = random.permutation(len(labels))
    (x, y), test = noisy(order[:1400], sized(72, 1)), noisy(order[1400:], 10)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), 65), "y": y})
    pyarrow.parquet.write_table(table, path := lab.root / "digits.parquet", row_group_size=100)
    pipeline, seeds = fl.Pipeline(sources.Table(path)), range(sized(8, 1))
    print("| Order | Accuracy over the seeds, % |\n|---|---|")
    with lab.host() as (_, address):
        for name, options in {
            "A full shuffle": {},
            '`"auto"`': {"shuffle_block": "auto"},
            "As stored": {"shuffle": False},
        }.items():
            print(f"| {name} | {spread([score(seed, **options) for seed in seeds], '{:.2f}')} |")


def run_in_lab(description, *measurements):
    parts = {each.__name__: each for each in measurements}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    flags = parser.parse_args()
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    with tempfile.TemporaryDirectory() as root:
        Path(root, "bucket").mkdir()
        with served(Path(root, "bucket")) as store:
            lab = Lab(Path(root), store)
            for name in flags.only:
                parts[name](lab, flags.rounds)
                print(flush=True)


if __name__ == "__main__":
    run_in_lab(__doc__, first_batches, hosts, rates, tokenizing, accuracy)
