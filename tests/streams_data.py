"""Parts whose samples say what they are, and corpora whose tokens do."""

import collections
import gzip
import itertools
import json

import numpy as np

import feedline as fl
from large_data import parquet
from support import write_files

EOS = 1


def numbered(root, name, size):
    """A table. A sample's `n` is its row, and its `part` is the code of the name's first letter."""
    rows = (json.dumps({"part": ord(name[0]), "n": n}) for n in range(size))
    (path := root / f"{name}{size}.jsonl").write_text("\n".join(rows))
    return fl.sources.Table(path)


def samples_in(batch):
    return list(zip(map(chr, batch["part"].tolist()), batch["n"].tolist(), strict=True))


def steps_of(ranks, count, read=samples_in):
    """Each step's samples on all the ranks, in the stream's order."""
    steps = []
    for batches in zip(*(itertools.islice(each, count) for each in ranks), strict=True):
        rows = [row for b in batches for row in zip(b.ids.tolist(), read(b), strict=True)]
        steps.append([sample for _, sample in sorted(rows, key=lambda row: row[0])])
    return steps


def by_part(samples):
    found = collections.defaultdict(list)
    for name, number in samples:
        found[name].append(number)
    return found


def check_passes(numbers, size):
    """None comes twice before all have come once."""
    for first in range(0, len(numbers), size):
        own = numbers[first : first + size]
        assert len(set(own)) == len(own) and max(own) < size


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def corpus(files=40, rows=9, longest=30, first=2):
    """Each file's documents. No token comes twice, and none is the eos or the padding."""
    rng, tokens = np.random.default_rng(files), itertools.count(first)
    lengths = rng.integers(0, longest, (files, rows)).tolist()
    return [[list(itertools.islice(tokens, n)) for n in own] for own in lengths]


def stored(documents, form):
    """By name."""

    def encoded(own):
        if form == "parquet":
            return parquet({"n": range(len(own)), "tokens": own}, row_group_size=4)
        data = "".join(json.dumps({"n": n, "tokens": each}) + "\n" for n, each in enumerate(own))
        return gzip.compress(data.encode(), mtime=0) if form.endswith("gz") else data.encode()

    return {f"{number:03}.{form}": encoded(own) for number, own in enumerate(documents)}


def online(root, documents, form="jsonl.gz", length=16, **options):
    table = fl.sources.Table(write_files(root, stored(documents, form)) / f"*.{form}")
    return fl.sources.Packed(table, length, **{"eos": EOS, "online": True} | options)


def rows_in(batch):
    """Each row's segments."""
    return [
        [tokens[segments == number].tolist() for number in range(1, segments.max() + 1)]
        for tokens, segments in zip(batch["tokens"], batch["segments"], strict=True)
    ]


def looked_up(origins, documents):
    """What `rows_in` should give, by each row's origins."""
    return [
        [
            [*documents[int(o.path.rpartition("/")[2][:3])][o.row], EOS][o.start : o.stop]
            for o in row
        ]
        for row in origins
    ]
