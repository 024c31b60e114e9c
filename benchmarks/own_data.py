"""Object storage against the disk, and a Dataset that holds the GIL against torch's loader."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import feedline as fl
from common import BATCH, PHOTOS, ROOT, feedline, photographs, training_pipeline


class PurePython:
    """About a millisecond of Python for each sample."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return np.full(256, sum(n * n % 7 for n in range(20_000)), np.float32), index


def storage(folder, rounds):
    from contenders import write_list
    from ragged import race

    sys.path.append(str(ROOT / "tests"))
    from seaweed import s3_server

    listed = write_list(photographs(PHOTOS) * 20, folder)
    packing = [sys.executable, "-m", "feedline_server", "pack", listed, folder / "a"]
    subprocess.run(packing, check=True, capture_output=True)
    with s3_server(folder) as (client, relay, variables):
        client.put("a.rec", folder / "a.rec", max_concurrency=1)
        os.environ.update(variables)
        relay.delay = 0.02
        for name, cache, block in [
            ("no cache", "0", None),
            ("cached, shuffle_block=64", "2GB", 64),
        ]:
            flags = ["--data-root", folder, "--data-root=s3://data", "--disk-cache-bytes", cache]
            with contextlib.ExitStack() as stack:
                _, address = stack.enter_context(feedline("serve", "--listen=127.0.0.1:0", *flags))
                remote, local = (
                    stack.enter_context(
                        fl.Loader(
                            training_pipeline(fl.sources.RecordIO(f"{at}/a.rec"), "uint8"),
                            BATCH,
                            address=address,
                            shuffle_block=block,
                            last_batch="drop",
                        )
                    )
                    for at in ("s3://data", folder)
                )
                race(f"S3 with 20 ms added, {name}, against disk", remote, local, BATCH, 32, rounds)


def python(rounds):
    from feedline.torch import DataLoader
    from ragged import peer, race

    with DataLoader(fl.Pipeline(fl.sources.Dataset("own_data:PurePython")), BATCH) as ours:
        race(
            "a Dataset, against torch's DataLoader",
            ours,
            peer(PurePython(), BATCH, None),
            BATCH,
            64,
            rounds,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    print("| Work | Samples/s | The peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_INDEX_DIR"] = scratch
        storage(Path(scratch), flags.rounds)
    python(flags.rounds)
