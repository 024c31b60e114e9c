"""What jobs save by sharing and caching, and how the rate goes with threads, size and metrics."""

import contextlib
import itertools
import multiprocessing
import os
import socket
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import simplejpeg
from PIL import Image

import feedline as fl
from common import (
    BATCH,
    EXACT,
    IS_TINY,
    PHOTOS,
    check_same_work,
    feedline,
    gil_seconds,
    index,
    photographs,
    sized,
    spread,
    training_pipeline,
    wait_until_quiet,
    work_of,
    write_list,
)

ROUNDS, SECONDS = sized((7, 3.0), (1, 0.05))
# A tiny run has no time to start twenty servers. It keeps one with a cache, and one without.
_KEPT, _AT_THE_END = {}, contextlib.ExitStack()


def new_server(*flags):
    return feedline("serve", "--listen=127.0.0.1:0", "--data-root=/", "--device=cpu", *flags)


def serving(*flags):
    if not IS_TINY:
        return new_server(*flags)
    cache = "--cache-bytes=" + ("1GB" if any("--cache" in each for each in flags) else "0")
    if cache not in _KEPT:
        _KEPT[cache] = _AT_THE_END.enter_context(new_server(cache, "--workers=1"))
    return contextlib.nullcontext(_KEPT[cache])


def steps(stack, source, address, **options):
    pipeline = source if isinstance(source, fl.Pipeline) else training_pipeline(source, "uint8")
    loader = stack.enter_context(fl.Loader(pipeline, BATCH, address=address, **options))
    return itertools.chain.from_iterable(itertools.repeat(loader))


def rate(batches):
    for _ in itertools.islice(batches, sized(20, 0)):  # What was prefetched must not count.
        pass
    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        samples += sum(len(batch.ids) for batch in itertools.islice(batches, 4))
    return samples / (time.perf_counter() - began)


def compare(what, ours, theirs, rounds=ROUNDS):
    """Takes turns, and changes who goes first."""
    rates = {ours: [], theirs: []}
    for number in range(rounds):
        for each in (ours, theirs)[:: 1 if number % 2 else -1]:
            wait_until_quiet()
            rates[each].append(each())
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
    print(
        f"| {what}", *map(spread, rates.values()), spread(ratios, "{:.2f}"), sep=" | ", flush=True
    )


def two_servers(what, ours, theirs):
    """Each is a source and the server's flags."""
    with contextlib.ExitStack() as stack:
        first, second = (
            steps(stack, source, stack.enter_context(serving(*flags))[1])
            for source, *flags in (ours, theirs)
        )
        # No setting of a server may change a byte.
        options = [EXACT] if ours[0] is theirs[0] else []
        check_same_work(what, work_of(first), work_of(second), *options)
        compare(what, lambda: rate(first), lambda: rate(second))


def decoding_rate(_):
    files = itertools.cycle(Path(name).read_bytes() for name, _ in photographs(PHOTOS))
    began, images = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        simplejpeg.decode_jpeg(next(files))
        images += 1
    return images / (time.perf_counter() - began)


def two_cores():
    """What a second core is worth on this machine, to programs that share nothing."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def total(processes):
            return sum(pool.map(decoding_rate, range(processes)))

        total(2)
        compare("Two processes of libjpeg-turbo against one", lambda: total(2), lambda: total(1))


def sweep(source, workers):
    with serving(f"--workers={workers}") as (_, address), ThreadPoolExecutor(4) as pool:

        def total(jobs):
            with contextlib.ExitStack() as stack:
                return sum(pool.map(rate, [steps(stack, source, address) for _ in range(jobs)]))

        what = f"Four jobs against one, {workers} worker(s)"
        with contextlib.ExitStack() as stack:
            alone = work_of(steps(stack, source, address))
        with contextlib.ExitStack() as stack:
            for each in pool.map(work_of, [steps(stack, source, address) for _ in range(4)]):
                check_same_work(what, alone, each, EXACT)
        compare(what, lambda: total(4), lambda: total(1), sized(5, 1))


def metrics(source):
    """By CPU time, since 2% is far below the noise of a rate."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        scraped = f"127.0.0.1:{free.getsockname()[1]}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        new_server("--metrics-listen", scraped) as (process, address),
        contextlib.ExitStack() as stack,
    ):
        batches, supervisor, stop = (
            steps(stack, source, address),
            psutil.Process(process.pid),
            threading.Event(),
        )

        def scrape():
            while not stop.wait(1.0):
                opener.open(f"http://{scraped}/metrics").read()

        rate(batches)
        (worker,) = supervisor.children()
        threading.Thread(target=scrape).start()
        before = [sum(each.cpu_times()[:2]) for each in (supervisor, worker)]
        for _ in range(5):
            rate(batches)
        stop.set()
        ours, work = (
            sum(p.cpu_times()[:2]) - b for p, b in zip((supervisor, worker), before, strict=True)
        )
    print(f"Coordinator and metrics, scraped each second, of the worker's CPU: {ours / work:.2%}")


def distinct_copies(folder):
    """A data set in which no two files are alike, and its size once decoded."""
    (label := Path(folder, "distinct", "a")).mkdir(parents=True)
    size = 0
    for number, (name, _) in enumerate(photographs(PHOTOS) * sized(10, 2)):
        (label / f"{number}.jpg").write_bytes(Path(name).read_bytes() + b"%d" % number)
        with Image.open(name) as image:
            size += 3 * image.width * image.height
    return fl.sources.ImageFolder(label.parent), size


def half_cache(source, size, workers):
    flags = f"--cache-bytes={size // 2}", f"--workers={workers}"
    with serving(*flags) as (_, address), fl.Admin(address) as admin:

        def counts(epochs):
            with contextlib.ExitStack() as stack:
                batches = steps(stack, source, address, seed=epochs)
                next(batch for batch in batches if batch.epoch == epochs)
            time.sleep(2)  # For the workers' next reports.
            reports = [worker["report"] for worker in admin.workers()]
            return [sum(each[key] for each in reports) for key in ("cache_hits", "cache_misses")]

        before = counts(1)
        hits, misses = (b - a for a, b in zip(before, counts(10), strict=True))
    print(
        f"Hits after the first epoch, with {workers} cache(s) of half the data set: "
        f"{hits / (hits + misses):.0%}"
    )


def gil(what, source, *flags):
    with serving(*flags) as (process, address), contextlib.ExitStack() as stack:
        batches, (worker,) = steps(stack, source, address), psutil.Process(process.pid).children()
        rate(batches)
        seconds = gil_seconds(worker.pid, batches)
    print(f"The GIL, {what}: {1e6 * seconds:.1f} µs an image")


def million_files(folder):
    def first_open():
        with (
            serving() as (_, address),
            fl.Loader(pipeline, BATCH, address=address, timeout=900) as loader,
        ):
            began = time.perf_counter()
            len(loader)
            return time.perf_counter() - began

    for number in range(sized(1000, 2)):
        (label := Path(folder, "million", f"n{number:08}")).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(first := label / "0.JPEG")
        for each in range(1, sized(1000, 8)):
            os.link(first, label / f"{label.name}_{each}.JPEG")
    pipeline = training_pipeline(fl.sources.ImageFolder(label.parent), "uint8")
    before = first_open()
    index(label.parent)
    after = spread([first_open() for _ in range(3)], "{:.2f}")
    print(f"A new worker opens a folder of a million files, s: {before:.1f}; once indexed, {after}")


def main():
    with tempfile.TemporaryDirectory() as folder, _AT_THE_END:
        os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
        small, large, indexed = (
            write_list(photographs(PHOTOS) * repeats, folder) for repeats in (100, 1000, 101)
        )
        index(indexed)
        small, large, indexed = map(fl.sources.ImageList, (small, large, indexed))
        validation = fl.Pipeline(small, [fl.ops.Resize(256), fl.ops.CenterCrop(224)])
        print("| Comparison | Images/s | Against | Ratio |\n|---|---|---|---|")
        sweep(small, 1)
        sweep(small, 2)
        two_servers("Two threads against one", (small, "--threads=2"), (small, "--threads=1"))
        two_cores()
        two_servers("180,000 samples against 18,000", (large,), (small,))
        two_servers(
            "Validation, cached against not", (validation, "--cache-bytes=1GB"), (validation,)
        )
        distinct, size = distinct_copies(folder)
        half = distinct, f"--cache-bytes={size // 2}"
        two_servers("Two workers against one, half cached by each", (*half, "--workers=2"), half)
        print()
        for workers in sized([1, 2], [1]):
            half_cache(distinct, size, workers)
        metrics(small)
        gil("cold", small)
        if not IS_TINY:  # py-spy samples for a second at least.
            gil("with the index", indexed)
            gil("cached", small, "--cache-bytes=1GB")
        million_files(folder)


if __name__ == "__main__":
    main()
