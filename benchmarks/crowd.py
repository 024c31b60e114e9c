"""A steady job on one worker: beside each kind of guest, and then while twenty come and go."""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import xxhash

import feedline as fl
import guests
from common import PHOTOS, feedline, photographs, sized, training_pipeline, write_list

BUFFER_BYTES, BATCH = 512 << 20, 16
BOUND = BUFFER_BYTES + (1 << 30)
# Every time below counts in these, so a tiny run goes through its minute in three seconds.
SECOND = sized(1, 0.05)


def now():
    return time.monotonic() / SECOND


def longest_wait(times):
    return np.diff(times, prepend=0).max()


def host(plan, folder, address, zero):
    """Runs visits, each a kind with its first and last second. Gives the errors."""

    def one(seed, kind, first, last):
        time.sleep(SECOND * max(0, zero + first - now()))
        threading.Timer(SECOND * (zero + last - now()), (leave := threading.Event()).set).start()
        return [f"{kind}: {e!r}" for e in guests.visit(kind, folder, address, seed, leave)]

    with ThreadPoolExecutor(len(plan) or 1) as pool:
        futures = [pool.submit(one, seed, *each) for seed, each in enumerate(plan, 1)]
        return [error for each in futures for error in each.result()]


def steady(folder, address):
    """Each batch's digest."""
    pipeline = training_pipeline(fl.sources.ImageList(folder / "photos.lst"), "uint8")
    with fl.Loader(pipeline, BATCH, address=address, last_batch="drop") as loader:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            yield xxhash.xxh3_64_intdigest(batch["image"]), batch.ids.tobytes()


class Bench:
    def __init__(self, folder, address, worker, hosts):
        self.folder, self.address, self.worker, self._hosts = folder, address, worker, hosts

    def beside(self, plan, seconds):
        """The second at which each of the steady job's batches came, and their digests."""
        times, digests, self.peak = [], [], collections.Counter()
        with contextlib.closing(steady(self.folder, self.address)) as batches:
            digests.append(next(batches))
            zero = now()
            hosting = self._hosts.apply_async(host, (plan, self.folder, self.address, zero))
            while not times or times[-1] < seconds:
                digests.append(next(batches))
                times.append(now() - zero)
                self.peak |= {"descriptors": self.worker.num_fds()}
        self.errors = hosting.get()
        return np.array(times), digests

    def rate_alone(self):
        times, _ = self.beside([], 6)
        return (times > 1).sum() / (times[-1] - 1)

    def most_memory(self):
        """The kernel's own record since the last call, which misses no moment."""
        status = Path(f"/proc/{self.worker.pid}/status").read_text()
        Path(f"/proc/{self.worker.pid}/clear_refs").write_text("5")
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    def when_idle(self):
        time.sleep(5 * SECOND)
        memory = self.worker.memory_info()
        return memory.rss, self.worker.num_fds(), len(self.worker.children(recursive=True))


def pairs(bench, words):
    print("| Beside | Its rate, of that alone | Longest wait, s | Most memory, MB |")
    print("|---|---|---|---|")
    groups = {kind: [kind] for kind in guests.KINDS} | {
        "six jobs": ["4K photographs, batch 64"] * 6
    }
    for name, kinds in groups.items():
        if any(word in name for word in words):
            alone = bench.rate_alone()
            bench.most_memory()
            times, _ = bench.beside([(kind, 0, 20) for kind in kinds], 20)
            share = (times > 5).sum() / (times[-1] - 5) / alone
            memory = bench.most_memory() / 1e6
            print(f"| {name} | {share:.0%} | {longest_wait(times):.2f} | {memory:,.0f} |")


def crowd(bench, seconds):
    rng, plan = random.Random(0), []
    kinds = sized(guests.KINDS, ["photographs", "3,000 tars", "a Map that hangs"])
    for kind in collections.Counter(kinds).elements():
        last = 0
        while (first := last + rng.uniform(2, 60)) < seconds - 5:
            plan.append((kind, first, last := min(first + rng.uniform(10, 60), seconds)))
    before, idle = bench.rate_alone(), bench.when_idle()
    bench.most_memory()
    times, digests = bench.beside(plan, seconds)
    memory, descriptors, errors = bench.most_memory(), bench.peak["descriptors"], bench.errors
    afterwards, began = bench.when_idle(), now()
    with contextlib.closing(steady(bench.folder, bench.address)) as undisturbed:
        differing = sum(ours != theirs for ours, theirs in zip(digests, undisturbed, strict=False))
    # The machine's speed drifts, so this is measured on both sides.
    alone = (before + len(digests) / (now() - began)) / 2

    def jobs_at(second, but=()):
        return 1 + sum(a <= second < b for kind, a, b in plan if kind not in but)

    def of_equal_share(but):
        due = [alone / jobs_at(second + 0.5, but) for second in range(seconds)]
        minutes = np.histogram(times, range(0, seconds + 1, 60))[0]
        worst = min(count / sum(due[60 * n :][:60]) for n, count in enumerate(minutes))
        return f"{len(times) / sum(due):.0%}, and {worst:.0%} in the worst minute"

    most = max(map(jobs_at, range(seconds)))
    rows = {
        "Jobs started, and the most at once": f"{len(plan)} and {most}",
        "Batches that differ from an undisturbed run's": f"{differing} of {len(digests):,}",
        "The longest wait": f"{longest_wait(times):.2f} s",
        "Its rate, of an equal share": of_equal_share(()),
        "The same, not counting jobs whose code sleeps": of_equal_share(guests.IDLE),
        "The worker's most memory, and its bound": f"{memory / 1e6:,.0f} and {BOUND / 1e6:,.0f} MB",
        "Its most descriptors": descriptors,
        "Memory before and after": f"{idle[0] / 1e6:,.0f} and {afterwards[0] / 1e6:,.0f} MB",
        "Descriptors before and after": f"{idle[1]} and {afterwards[1]}",
        "Children afterwards": afterwards[2],
        "Guests' errors": "; ".join(errors) or "None",
    }
    print("\n| In the crowd | Measured |\n|---|---|")
    print(*(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")
    if differing:
        raise SystemExit("the crowd changed some of the steady job's batches")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=sized(10, 1))
    words = sized([""], ["tars"])
    parser.add_argument("--beside", nargs="*", default=words, help="words from guests' names")
    flags = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["FEEDLINE_INDEX_DIR"] = str(folder / "indexes")
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.path.dirname(guests.__file__), os.environ.get("PYTHONPATH")])
        )
        guests.make_data(folder, photographs(PHOTOS))
        os.rename(write_list(photographs(PHOTOS) * 100, folder), folder / "photos.lst")
        hosts = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
        serving = ["serve", "--listen=127.0.0.1:0", "--device=cpu", "--workers=1"]
        serving += ["--data-root", folder, "--data-root", PHOTOS.resolve(), "--allow-module=guests"]
        server, address = stack.enter_context(feedline(*serving, "--buffer-bytes", BUFFER_BYTES))
        (worker,) = psutil.Process(server.pid).children()
        bench = Bench(folder, address, worker, hosts)
        if flags.minutes:
            crowd(bench, 60 * flags.minutes)
        if flags.beside:
            pairs(bench, flags.beside)


if __name__ == "__main__":
    main()
