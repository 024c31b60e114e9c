"""What a Loader does to the trainer's process. Each test runs a trainer of its own."""

import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest

import feedline as fl
from support import has_ended, run_python, wait_until, without_progress

START = """
import gc, itertools, os, signal, sys, threading, time
import psutil
import feedline as fl
from support import AUGMENT, forever, summary, wait_until
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), [fl.ops.RandomResizedCrop(200)])
me = psutil.Process()
"""


def test_importing_loads_no_codec_compiler_or_framework():
    code = "import sys, feedline; print(*{name.split('.')[0] for name in sys.modules})"
    heavy = {"PIL", "numba", "nvidia", "torch", "mxnet", "cupy", "feedline_server"}
    assert not heavy & set(run_python(code).stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_broken_loops_and_dropped_loaders_leak_nothing(folder, transport):
    code = """
def use():
    loader = fl.Loader(pipeline, 2, transport=sys.argv[2])
    for epoch in range(10):
        loader.set_epoch(epoch)
        for batch in loader:
            break
def held():
    return threading.active_count(), me.num_fds(), len(me.children())
use()
wait_until(lambda: held()[::2] == (1, 1))
before = held()
for _ in range(2):
    use()
wait_until(lambda: all(now <= then for now, then in zip(held(), before)))
"""
    assert without_progress(run_python(START + code, folder(26), transport).stderr) == ""


@pytest.mark.slow
def test_a_forked_child_keeps_its_batch_and_does_the_parent_no_harm(folder):
    code = """
loader = fl.Loader(pipeline, 2)
batches = forever(loader)
batch = next(batches)
expected = summary(batch)
wait, go = os.pipe()
if (child := os.fork()) == 0:
    os.read(wait, 1)
    assert summary(batch) == expected
    try:
        next(batches)
    except fl.FeedlineError as error:
        sys.exit(0 if "forked" in str(error) else 3)
    sys.exit(4)
del batch
head = [summary(each) for each in itertools.islice(batches, 60)]
os.write(go, b"x")
assert os.waitpid(child, 0)[1] == 0
tail = [summary(each) for each in itertools.islice(batches, 60)]
again = itertools.islice(forever(fl.Loader(pipeline, 2)), 1, 121)
assert head + tail == [summary(each) for each in again]
"""
    run_python(START + code, folder(26))


@pytest.mark.slow
def test_a_fork_just_after_a_loader_has_closed_neither_hangs_nor_aborts(folder):
    code = """
for _ in range(40):
    with fl.Loader(pipeline, 2) as loader:
        next(iter(loader))
    for _ in range(3):
        if (child := os.fork()) == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
if (child := os.fork()) == 0:
    sys.exit(len(list(fl.Loader(pipeline, 2))) != 13)
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(START + code, folder(26))


@pytest.mark.slow
def test_a_loader_made_before_a_fork_works_in_each_child(folder):
    code = """
import multiprocessing
loader = fl.Loader(pipeline, 2)
def count(_):
    with loader:
        return sum(len(batch.ids) for batch in loader)
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    print(pool.map(count, range(2), 1))
"""
    assert run_python(START + code, folder(26)).stdout == "[26, 26]\n"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_private_server_is_its_users_alone_and_dies_with_the_trainer(folder, number):
    code = START + "for _ in forever(fl.Loader(pipeline, 2)): print(flush=True); time.sleep(0.01)"
    command = [sys.executable, "-c", code, folder(26)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        sockets = [c for each in family for c in each.net_connections("all") if c.laddr]
        assert all(isinstance(each.laddr, str) for each in sockets), "it listens on the network"
        (private,) = {os.path.dirname(each.laddr) for each in sockets if each.laddr[0] == "/"}
        assert stat.S_IMODE(os.stat(private).st_mode) == 0o700
        trainer.send_signal(number)
        trainer.wait(30)
    wait_until(lambda: all(map(has_ended, family)) and not os.path.exists(private))


@pytest.mark.slow
def test_loaders_that_are_open_at_exit_leave_their_private_server_quietly(folder):
    # As under torch, finalizers are in use before Feedline is imported, so they run after its own.
    first = "import weakref; weakref.finalize(weakref, int)\n"
    code = "for each in (loaders := [fl.Loader(pipeline, 2) for _ in range(3)]): next(iter(each))"
    command = [sys.executable, "-c", first + START + code, folder(26)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "goaway" not in ended.stderr and "cannot listen" not in ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_private_server_that_is_ended_comes_back(folder, number, tmp_path):
    (tmp_path / "sqlite3.py").write_text("raise SystemExit(1)")
    code = """
expected = [summary(batch) for batch in itertools.islice(forever(fl.Loader(pipeline, 2)), 90)]
batches = forever(fl.Loader(pipeline, 2))
head = [summary(next(batches))]
for each in me.children(recursive=True):
    each.send_signal(int(sys.argv[2]))
assert head + [summary(batch) for batch in itertools.islice(batches, 89)] == expected
"""
    run_python(START + code, folder(26), int(number), cwd=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": 2, "last_batch": "keep"}, "one of 'partial'"),
        ({"batch_size": 2, "world_size": 2, "num_shards": 3}, "4 is the next count"),
        ({"batch_size": 4, "world_size": 1, "max_batch_size": 3}, "max_batch_size must be from 4"),
        ({"batch_size": 2, "job": "a\nb"}, "printable"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_starts(options, message):
    with pytest.raises(fl.SpecError, match=message):
        fl.Loader(fl.Pipeline(fl.sources.ImageFolder("a")), **options)
