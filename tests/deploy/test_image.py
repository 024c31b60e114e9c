"""The image that `make image` built, as its own user and with its root read-only."""

import contextlib
import json
import os
import subprocess

import psutil
import pytest

import feedline as fl
from programs import running
from support import AUGMENT, ROOT, summary, wait_until

BUILDAH = ROOT / "deploy/image/buildah"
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
        command = [BUILDAH, "run", "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
        command += [f"--volume={folder(26)}:/data:ro", f"--volume={scratch}:/tmp"]
        # buildah has no flag for a read-only root. All of it is root's, so this user cannot write.
        writable = ["find", "/", "-xdev", "-writable", "-not", "-type", "l", "-path", "/opt/*"]
        assert not subprocess.run([*command, container, *writable], capture_output=True).stdout
        command += ["--env=NUMBA_DEBUG_CACHE=1", "--env=PYTHONUNBUFFERED=1", container]
        command += [*config["Entrypoint"], "serve", "--listen=127.0.0.1:0", "--data-root=/data"]
        process = stack.enter_context(running([*command, "--device=cpu"], log := tmp_path / "log"))
        wait_until(lambda: "ready: " in log.read_text() or process.poll() is not None, 120)
        address = log.read_text().partition("ready: ")[2].split()[0]
        family = psutil.Process(process.pid).children(recursive=True)
        server, worker = (each for each in family if each.name() in ("feedline", "python3"))
        stack.callback(process.wait)
        stack.callback(server.terminate)
        assert worker.uids().real == 65532
        pipeline = fl.Pipeline(fl.sources.ImageFolder("/data"), AUGMENT)
        ours = list(map(summary, load(pipeline, 4, address=address)))
        assert ours == list(map(summary, load(26, 4)))
    assert "data loaded" in log.read_text()
    assert "data saved" not in log.read_text()
