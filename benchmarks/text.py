"""Packed rows, tokenizing and tables against their peers, and how a large corpus opens."""

import argparse
import functools
import itertools
import json
import os
import tempfile
import time

import numpy as np
import psutil
import pyarrow.parquet

import feedline as fl
from common import DATA, IS_TINY, feedline, index, sized
from text_contenders import CORES, EOS, LENGTH
from turns import Contender, exit_if_any_failed, race_in

WIKITEXT = DATA / "text" / "wikitext2_valid.txt"
MEAN_DOCUMENT, PIECE = 1000, sized(10**7, 10**5)
race = functools.partial(race_in, "text_contenders", "Rows", unmeasured=100)


def token_file(path, pieces):
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for _ in range(pieces):
            tokens = rng.integers(0, EOS, PIECE, np.uint16)
            tokens[rng.integers(0, PIECE, PIECE // MEAN_DOCUMENT)] = EOS
            file.write(tokens)
    return path


def packed(folder, flags):
    path, alone = token_file(f"{folder}/a.bin", 10), ("tokens",)
    contenders = {
        "Feedline": Contender("packed", (path,)),
        "Tokens alone: torch's own collation": Contender("memmap_as_usual", (path,), fields=alone),
    }
    peers = {"torch": "memmap", "Grain": "grain_rows", "LitData": "litdata_rows"}
    for title, given, fields in ("With segments", "all", ()), ("Tokens alone", "tokens", alone):
        for (name, peer), workers in itertools.product(peers.items(), sized([0, CORES], [0])):
            contender = Contender(peer, (path, given, workers), fields=fields)
            contenders[f"{title}: {name}, {workers} workers"] = contender
    race("Packed rows", contenders, flags.batch, flags.rounds, "With segments", "Tokens alone")


def sizes(folder, flags):
    paths = {n: token_file(f"{folder}/{n}.bin", 10 ** (n - 7)) for n in (9, 8)}
    files = {f"10^{n} tokens": Contender("packed", (path,)) for n, path in paths.items()}
    # The difference is within the noise of a few rounds.
    race("Packed rows by the file's size", files, flags.batch, 3 * flags.rounds, "10^8")


def tokenizer_file():
    from huggingface_hub import hf_hub_download

    if IS_TINY:
        return DATA / "text" / "tokenizer.json"
    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


def tokenizing(folder, flags):
    tokenizer = flags.tokenizer or tokenizer_file()
    with open(flags.text) as lines, open(path := f"{folder}/a.jsonl", "w") as out:
        texts = [json.dumps({"text": line}) + "\n" for line in lines if line.strip()]
        out.writelines(texts * 20)
    contenders = {
        "Feedline": Contender("tokenized", (path, tokenizer)),
        "encode_batch": Contender("encode_batch", (path, tokenizer), tolerance=0),
    }
    # The peer reads in order, so only all the texts together are like a shuffled sample.
    options = {"unmeasured": 20, "checked_samples": len(texts)}
    race("Tokenizing JSON Lines", contenders, 256, flags.rounds, "encode_batch", **options)


def table_file(folder, count, width):
    columns = np.random.default_rng(0).standard_normal((width, count), np.float32)
    rows = pyarrow.table({f"c{number}": each for number, each in enumerate(columns)})
    pyarrow.parquet.write_table(rows, path := f"{folder}/a.parquet", row_group_size=1 << 17)
    return path


def table(folder, flags):
    path = table_file(folder, sized(128 * 8192, 1024), 40)
    contenders = {"Feedline, shuffled": Contender("table", (path,))}
    for name, threads in ("one thread", 0), ("all cores", 1):
        contenders[f"pyarrow in order, {name}"] = Contender("pyarrow_in_order", (path, threads))
    race("A table of 40 numbers", contenders, 8192, flags.rounds, "pyarrow", unmeasured=20)


def anonymous_megabytes(process):
    with open(f"/proc/{process.pid}/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def corpus(folder, flags):
    """Megatron's .idx for 10^7 documents, beside a sparse .bin."""
    count = sized(10**7, 1000)
    lengths = np.random.default_rng(0).integers(1, 2 * MEAN_DOCUMENT, count, np.int32)
    ends = 2 * lengths.cumsum(dtype=np.int64)
    with open(f"{folder}/a.idx", "wb") as file, open(f"{folder}/a.bin", "wb") as tokens:
        file.write(b"MMIDIDX\0\0" + np.uint64(1).tobytes() + b"\x08")
        for part in np.array([count, count + 1]), lengths, ends - 2 * lengths, np.arange(count + 1):
            file.write(part)
        tokens.truncate(ends[-1])
    pipeline = fl.Pipeline(fl.sources.Packed(fl.sources.TokenFile(f"{folder}/a.bin"), LENGTH))
    pipeline.save(f"{folder}/a.yaml")
    began = time.perf_counter()
    index(f"{folder}/a.yaml")
    print(f"\n{ends[-1] // 2:,} tokens are indexed in {time.perf_counter() - began:.1f} s.")
    state = None
    for doing in "Opening", "Resuming":
        began = time.perf_counter()
        with feedline("serve", "--listen=127.0.0.1:0", "--data-root", folder) as (server, address):
            ready = time.perf_counter()
            with fl.Loader(pipeline, flags.batch, address=address) as loader:
                loader.load_state_dict(state) if state else loader.set_epoch(3, len(loader) // 2)
                next(batches := iter(loader))
                first = time.perf_counter()
                for _ in range(sized(500, 2)):
                    next(batches)
                state, family = loader.state_dict(), psutil.Process(server.pid).children(True)
                held = [anonymous_megabytes(each) for each in (server, *family)]
        print(
            f"{doing}: a new server is ready in {ready - began:.2f} s, and gives the first batch "
            f"{first - ready:.2f} s later. After 500 more, its processes hold "
            f"{' + '.join(f'{each:.0f}' for each in held)} MB of anonymous memory."
        )


if __name__ == "__main__":
    works = {each.__name__: each for each in (packed, sizes, tokenizing, table, corpus)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument("--batch", type=int, default=32, help="of packed rows")
    parser.add_argument("--text", default=WIKITEXT, help="a file with a document in each line")
    parser.add_argument(
        "--tokenizer",
        help="a tokenizer.json; by default GPT-2's is downloaded",
    )
    arguments = parser.parse_args()
    for name in arguments.work:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FEEDLINE_INDEX_DIR"] = f"{scratch}/indexes"
            works[name](scratch, arguments)
    exit_if_any_failed()
