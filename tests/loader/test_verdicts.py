"""Each stage is made slow in turn. That of storage is with the tests of object storage."""

import itertools
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from relay import Relay
from support import encode, forever, free_ports, text_file, wait_until, write_files

ops = fl.ops
pytestmark = pytest.mark.alone


def bottleneck_of(loader):
    batches = forever(loader)
    while loader.stats()["waited_seconds"] < 2 or loader.stats()["batches"] < 16:
        next(batches)
    return wait_until(lambda: next(batches) and loader.stats()["bottleneck"])


def test_slow_decoding(load, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    write_files(tmp_path, dict.fromkeys(["a/0.png", "a/1.png"], encode(noise, "PNG")))
    assert bottleneck_of(load(tmp_path, 2, [ops.CenterCrop(8)])) == "decode"


def test_slow_ops(load):
    slow = [ops.Resize((500, 500)), ops.GaussianBlur(21), ops.Resize((8, 8))]
    assert bottleneck_of(load(26, 4, slow)) == "augment"


def test_a_slow_network(servers, load):
    (port,), coordinator = free_ports(1), servers.coordinator()
    relay = Relay(port)
    relay.bytes_per_second = 2e6
    flags = (f"--listen=127.0.0.1:{port}", f"--advertise=127.0.0.1:{relay.port}")
    servers.worker(coordinator, "w", *flags)
    loader = load(26, 4, [ops.Resize((128, 128))], address=coordinator.address, transport="grpc")
    assert bottleneck_of(loader) == "transport"


@pytest.mark.parametrize("trainer_seconds", [0, 0.4])
def test_one_line_ends_an_epoch_only_if_it_starved(servers, load, caplog, trainer_seconds):
    server = servers.serve("--allow-module=users_code", "--threads=1")
    loader = load(26, 2, [ops.Map("users_code:dawdle")], address=server.address, job="j")
    for batch in loader:
        # A long first step, since the next requests hold several steps and may be made in any
        # order.
        time.sleep(trainer_seconds * (5 if batch.step == 0 else 1))
    if trainer_seconds:
        assert (caplog.messages, loader.stats()["verdict"]) == ([], None)
        return
    (line,) = caplog.messages
    assert re.fullmatch(
        r".*epoch 0: the trainer waited \d.*%\).* is augment: .* Map functions.", line
    )
    batches = forever(loader)
    with fl.Admin(server.address) as admin:
        wait_until(
            lambda: (
                next(batches) and admin.jobs()[0]["ranks"][0]["progress"]["bottleneck"] == "augment"
            )
        )


def test_cheap_samples_are_not_blamed_on_ops_that_they_lack(load, tmp_path):
    pipeline = fl.Pipeline(text_file(tmp_path / "a.txt", [300] * 5000))
    assert bottleneck_of(load(pipeline, 5000)) == "storage"


def test_an_outage_shows_while_it_lasts_and_is_named(servers, load):
    coordinator = servers.coordinator()
    worker = servers.worker(coordinator, "w")
    batches = forever(loader := load(26, 4, address=coordinator.address))
    next(batches)
    worker.kill()
    with fl.Admin(coordinator.address) as admin, ThreadPoolExecutor() as pool:
        taken = pool.submit(list, itertools.islice(batches, 200))
        progress = lambda: admin.jobs()[0]["ranks"][0]["progress"]  # noqa: E731
        wait_until(
            lambda: progress()["bottleneck"] == "outage" and progress()["waiting_share"] > 0.5
        )
        worker.start()
        taken.result()
    assert "no worker was in reach" in loader.stats()["verdict"]
