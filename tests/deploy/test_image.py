"""The image that `make image` built, as its own user and with its root read-only."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

import feedline as fl
from programs import running
from support import AUGMENT, ROOT, summary, wait_until

BUILDAH = ROOT / "deploy/image/buildah"
# `buildah run` cannot make the root read-only.
ENTER = """
mount --bind --read-only "$1" "$1"
mount --bind --read-only "$2" "$1/data"
mount --bind "$3" "$1/tmp"
mount --types proc proc "$1/proc"
mount --rbind /dev "$1/dev"
shift 3
exec chroot "$@"
"""
pytestmark = pytest.mark.skipif("IMAGE" not in os.environ, reason="`make image` runs this")


def buildah(*arguments):
    return subprocess.check_output([BUILDAH, *arguments], text=True).strip()


def test_it_streams_the_same_batches_and_compiles_nothing(folder, load, tmp_path):
    config = json.loads(buildah("inspect", "--type=image", os.environ["IMAGE"]))["OCIv1"]["config"]
    (scratch := tmp_path / "scratch").mkdir()
    scratch.chmod(0o1777)
    folder(26).chmod(0o755)
    with contextlib.ExitStack() as stack:
        container = buildah("from", "--pull-never", os.environ["IMAGE"])
        stack.callback(buildah, "rm", container)
        root = Path(buildah("mount", container))
        (root / "data").mkdir()
        command = ["unshare", "--mount", "sh", "-ec", ENTER, "-", root, folder(26), scratch]
        command += [f"--userspec={config['User']}", root, "env", "-i", *config["Env"]]
        command += ["NUMBA_DEBUG_CACHE=1", "PYTHONUNBUFFERED=1", *config["Entrypoint"], "serve"]
        command += ["--listen=127.0.0.1:0", "--data-root=/data", "--device=cpu"]
        process = stack.enter_context(running(command, log := tmp_path / "log"))
        wait_until(lambda: "ready: " in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        address = log.read_text().partition("ready: ")[2].split()[0]
        (worker,) = psutil.Process(process.pid).children()
        assert worker.uids().real == 65532
        mounts = Path(f"/proc/{worker.pid}/mounts").read_text()
        assert re.findall(r"^\S+ / \S+ (r.)", mounts, re.MULTILINE)[-1] == "ro"
        pipeline = fl.Pipeline(fl.sources.ImageFolder("/data"), AUGMENT)
        ours = list(map(summary, load(pipeline, 4, address=address)))
        assert ours == list(map(summary, load(26, 4)))
    assert "data loaded" in log.read_text()
    assert "data saved" not in log.read_text()
