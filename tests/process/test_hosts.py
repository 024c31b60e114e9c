"""What a host may do to a server."""

import os
import tempfile

import pytest

from feedline_server.system.cores import quotas
from support import run_python, write_files

EMPTIED = """
import glob, os, shutil, sys
import feedline as fl

def loader(factor):
    pipeline = fl.Pipeline(fl.sources.Dataset([{"x": n * factor} for n in range(4)]))
    return fl.Loader(pipeline, 4, shuffle=False, timeout=60)

def check(loader, factor):
    assert [batch["x"].tolist() for batch in loader] == [[n * factor for n in range(4)]]

with loader(1) as first:
    len(first)
    shutil.rmtree(os.environ["TMPDIR"])
    check(first, 1)
    for path in glob.glob(os.environ["TMPDIR"] + "/*/*"):
        os.unlink(path)
    with loader(2) as second:
        check(second, 2)
    check(first, 1)
shutil.rmtree(os.environ["TMPDIR"])
with loader(3) as third:
    check(third, 3)
"""


@pytest.mark.slow
def test_a_private_server_is_started_again_when_tmpdir_is_emptied():
    # Not under pytest's folder, which is too long a path for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        run_python(EMPTIED, env=os.environ | {"TMPDIR": folder})
        assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a.slice/b.service", {"a.slice/b.service/cpu.max": b"150000 100000\n"}, [2]),
        ("0::/a/b", {"a/b/cpu.max": b"max 100000\n", "a/cpu.max": b"300000 100000\n"}, [3]),
        ("0::/", {}, []),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a/b",
            {
                f"cpu/{group}/cpu.cfs_{name}_us": value
                for group, quota in (("a", b"50000\n"), ("a/b", b"-1\n"))
                for name, value in (("quota", quota), ("period", b"100000\n"))
            },
            [1],
        ),
    ],
)
def test_the_quotas_of_a_unit_and_its_slice_are_seen(tmp_path, membership, files, expected):
    write_files(tmp_path, {"proc/self/cgroup": membership.encode() + b"\n"})
    write_files(tmp_path / "sys/fs/cgroup", files)
    assert list(quotas(tmp_path)) == expected
