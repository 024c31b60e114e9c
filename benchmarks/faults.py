"""What each fault costs a trainer: its longest wait for a batch, less the usual longest."""

import argparse
import contextlib
import itertools
import signal
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import psutil

import feedline as fl
from common import (
    BATCH,
    PHOTOS,
    etcd,
    feedline,
    is_installed,
    photographs,
    sized,
    spread,
    training_pipeline,
    write_list,
)
from contenders import REPEATS

# The number of workers, and the signal that one of them gets. None kills the coordinator.
FAULTS = {
    "one of two workers is killed": (2, signal.SIGKILL),
    "one of two workers is frozen": (2, signal.SIGSTOP),
    "one of two workers is stopped": (2, signal.SIGTERM),
    "the only worker is killed": (1, signal.SIGKILL),
    "the coordinator is killed": (1, None),
}


def longest_wait(batches):
    times = [time.perf_counter(), *(time.perf_counter() for _ in itertools.islice(batches, 30))]
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def cost(data, count, number):
    """The extra wait, and how long the coordinator took to notice a freeze."""
    with contextlib.ExitStack() as stack:
        coordinator, address = stack.enter_context(feedline("coordinator", "--listen=127.0.0.1:0"))
        flags = ["worker", "--coordinator", address, "--data-root", "/", "--threads", 2 // count]
        workers = [stack.enter_context(feedline(*flags))[0] for _ in range(count)]
        listed = write_list(photographs(data) * REPEATS, stack.enter_context(TemporaryDirectory()))
        pipeline = training_pipeline(fl.sources.ImageList(listed), "uint8")
        loader = stack.enter_context(fl.Loader(pipeline, BATCH, address=address))
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        usual = min(longest_wait(batches), longest_wait(batches))
        (victim,) = psutil.Process(workers[0].pid).children()
        coordinator.kill() if number is None else victim.send_signal(number)
        began, extra = time.perf_counter(), longest_wait(batches) - usual
        if number != signal.SIGSTOP:
            return extra, None
        with fl.Admin(address) as admin:
            while len(admin.workers()) == count:
                time.sleep(0.05)
        victim.kill()
        return extra, time.perf_counter() - began


def takeover(number):
    """From a signal to the leader until another replica serves."""
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(etcd())
        flags = ("coordinator", "--listen=127.0.0.1:0", "--state", state)
        leader, _ = stack.enter_context(feedline(*flags))
        command = [sys.executable, "-m", "feedline_server", *flags, "--log-level=error"]
        standby = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(standby.kill)
        time.sleep(2)
        leader.send_signal(number)
        began = time.perf_counter()
        standby.stdout.readline()
        return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=PHOTOS)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS)[: sized(None, 1)])
    flags = parser.parse_args()
    for name in flags.only:
        fault = FAULTS[name]
        waits, noticed = zip(*(cost(flags.data, *fault) for _ in range(flags.rounds)), strict=True)
        dropped = f"; dropped after {spread(noticed, '{:.1f}')} s" if noticed[0] else ""
        print(
            f"{name}: {spread([max(wait, 0) for wait in waits], '{:.2f}')} s{dropped}", flush=True
        )
    signals = sized([signal.SIGKILL, signal.SIGTERM], [signal.SIGTERM])
    for number in signals if is_installed("etcd", "the change of leader") else ():
        seconds = spread([takeover(number) for _ in range(flags.rounds)], "{:.1f}")
        print(f"another replica serves after the leader's {number.name}: {seconds} s", flush=True)
