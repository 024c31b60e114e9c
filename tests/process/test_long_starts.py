"""Indexing and compiling are shown, are not timed out, happen once on a host, and are kept."""

import importlib.metadata
import io
import os
import pickle
import shutil
import subprocess
import sys

import pytest

import feedline as fl
from feedline.loader.transport.service import Wait
from feedline.v1.activity_pb2 import Activity
from feedline.wire import progress
from support import ROOT, patched, run_python, text_file

# Each line of a text file takes a while, and each reading of the file leaves a line in `notes`.
SLOW_LINES = """
import time
from feedline_server.storage import text

def lines(storage, path, *more, real=text.lines, **options):
    with open(f"{path}.notes", "a") as notes:
        print("read", file=notes)
    for number, line in real(storage, path, *more, **options):
        if number % EVERY == 0:
            time.sleep(0.01)
        yield number, line

text.lines = lines
"""
SLOW_START = """
import sys, time

began = time.monotonic()
while "feedline_server.process.indexer" in sys.argv and time.monotonic() - began < 6:
    pass
"""
KERNEL = """
from feedline_server.jit.compiled import compiled
from feedline_server.trial_constant import FACTOR

@compiled
def scaled(value):
    return FACTOR * value
"""
USE_KERNEL = """
from feedline_server.trial_kernel import scaled
print(scaled(10), "loaded" if scaled.stats.cache_hits else "compiled")
"""


@pytest.fixture(autouse=True)
def _no_index_yet(tmp_path, monkeypatch):
    """A piece is named by its file's content, which these tests share."""
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(tmp_path / "indexes"))


def words(path, lines):
    """With a vocabulary, indexing reads it once."""
    text_file(path, [8] * lines)
    return fl.sources.TextLines(path, vocabulary=["<unk>"])


@pytest.mark.parametrize(
    ("lines", "loaders"),
    [(20_000, 1), (200_000, 2)],
    ids=["in the worker", "in a child"],
)
@pytest.mark.slow
def test_indexing_outlasts_the_timeout_and_is_shown(
    servers, load, tmp_path, caplog, lines, loaders
):
    source = words(tmp_path / "a.txt", lines)
    variables = patched(tmp_path, f"EVERY = {lines // 500}{SLOW_LINES}")
    address = servers.serve(env=variables).address
    for _ in range(loaders):
        assert len(load(fl.Pipeline(source), 100, address=address, timeout=3)) == lines // 100
    assert f"indexing {tmp_path}/a.txt (" in caplog.text
    assert (tmp_path / "a.txt.notes").read_text() == "read\n"


@pytest.mark.slow
def test_an_indexer_that_starts_slowly_is_waited_for_and_shown(servers, load, tmp_path, caplog):
    pipeline = fl.Pipeline(words(tmp_path / "a.txt", 200_000))
    address = servers.serve(env=patched(tmp_path, f"EVERY = 500{SLOW_LINES}{SLOW_START}")).address
    assert len(load(pipeline, 100, address=address, timeout=3)) == 2000
    assert f"indexing {tmp_path}/a.txt (0%)" in caplog.text


@pytest.mark.slow
def test_a_retry_and_a_second_worker_join_the_indexing_that_has_begun(servers, load, tmp_path):
    source = words(tmp_path / "a.txt", 200_000)
    variables = patched(tmp_path, f"EVERY = 400{SLOW_LINES}")
    first, second = (servers.serve(env=variables).address for _ in range(2))
    gives_up = f"""
import os, threading, feedline as fl
from support import wait_until
def give_up():
    wait_until(lambda: os.path.exists("{tmp_path}/a.txt.notes"))
    os._exit(0)
threading.Thread(target=give_up).start()
len(fl.Loader(fl.Pipeline(fl.sources.TextLines("{tmp_path}/a.txt", vocabulary=["<unk>"])), 1,
    address="{first}"))
"""
    run_python(gives_up)
    for address in (second, first):
        assert len(load(fl.Pipeline(source), 100, address=address, timeout=3)) == 2000
    assert (tmp_path / "a.txt.notes").read_text() == "read\n"


def test_only_work_that_advances_puts_the_timeout_off():
    wait = Wait(100.0)
    wait.hear([Activity(what="indexing a", advances=1)])
    deadline = wait.deadline
    wait.hear([Activity(what="indexing a", advances=1), Activity(what="code", seconds_left=1)])
    assert wait.deadline == deadline
    assert "no further with indexing a" in str(wait.error("a worker", ""))
    wait.hear([Activity(what="indexing a", advances=2)])
    assert wait.deadline > deadline


def test_a_terminal_gets_a_bar_in_which_a_name_stays_text(monkeypatch):
    (terminal := io.StringIO()).isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    display = progress.Display()
    display.show(Activity(what="indexing \x1b[2J", done=1, total=4))
    display.close()
    assert terminal.getvalue().startswith("\rFeedline [#####---------------] 25% indexing ")
    assert "\x1b[2J" not in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")


@pytest.fixture
def install(tmp_path):
    """A copy of the server with one more kernel, and the variables of a process that uses it."""
    package = tmp_path / "feedline_server"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "server/feedline_server", package, ignore=ignored)
    (package / "trial_constant.py").write_text("FACTOR = 2\n")
    (package / "trial_kernel.py").write_text(KERNEL)
    variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    return package, variables | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.mark.slow
def test_one_process_compiles_for_all_and_again_when_an_imported_constant_changes(install):
    package, variables = install
    command = [sys.executable, "-c", USE_KERNEL]
    ranks = [subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) for _ in range(3)]
    told = sorted(rank.communicate()[0] for rank in ranks)
    assert told == [b"20 compiled\n", b"20 loaded\n", b"20 loaded\n"]
    (package / "trial_constant.py").write_text("FACTOR = 3\n")
    assert run_python(USE_KERNEL, env=variables).stdout == "30 compiled\n"
    # As an earlier release leaves it, if a type in the kernel's signature has moved since.
    (index,) = package.rglob("trial_kernel*.nbi")
    index.write_bytes(pickle.dumps(importlib.metadata.version("numba")) + b"cgone\nScan\n.")
    assert run_python(USE_KERNEL, env=variables).stdout == "30 compiled\n"


@pytest.mark.slow
@pytest.mark.parametrize("has_room", [True, False])
def test_it_runs_where_neither_the_install_nor_the_home_can_be_written(install, tmp_path, has_room):
    package, variables = install
    (package / "__pycache__").touch()  # A file in the way stops root too.
    variables |= {"HOME": "/dev/null", "XDG_CACHE_HOME": "", "TMPDIR": str(tmp_path)}
    full = "import resource, signal; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    runs = [run_python(full * (not has_room) + USE_KERNEL, env=variables) for _ in range(2)]
    assert runs[1].stdout == ("20 loaded\n" if has_room else "20 compiled\n")
    assert ("NUMBA_CACHE_DIR" in runs[0].stderr) != has_room
