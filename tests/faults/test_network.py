"""Hosts as network namespaces, joined by a link that is cut and healed."""

import os
import shutil
import subprocess
import sys

import pytest

from support import forever, ip, summary, wait_until

TRAINER = """
import sys, feedline as fl
from support import AUGMENT, forever, summary
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), AUGMENT)
with fl.Loader(pipeline, 4, address=sys.argv[2], token="t", job="j") as loader:
    batches = forever(loader)
    for _ in sys.stdin:
        print([summary(next(batches)) for _ in range(300)], flush=True)
    print(*{each["transport"] for each in loader.stats()["workers"].values()})
"""


@pytest.fixture
def hosts():
    names = [f"feedline-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        ip("netns add", names[1])
        ip("link add wire netns", names[0], "type veth peer name wire netns", names[1])
        for number, name in enumerate(names, 1):
            ip("-n", name, f"address add 10.77.0.{number}/24 dev wire")
            ip("-n", name, "link set wire up")
            ip("-n", name, "link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_the_network_is_cut_and_healed(hosts, servers, folder, load):
    on_server, on_trainer = (["ip", "netns", "exec", name] for name in hosts)
    tokens = ["--token", "t", "--admin-token", "a"]
    servers.serve(*tokens, listen="0.0.0.0:7460", prefix=on_server, env={"FEEDLINE_HOST": "server"})
    expected = forever(load(26, 4))
    status = [*on_server, sys.executable, "-m", "feedline_server", "admin", "--token=a", "jobs"]
    command = [*on_trainer, sys.executable, "-c", TRAINER, folder(26), "10.77.0.1:7460"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as trainer:
        for cut in (False, True, False):
            if cut:
                ip("-n", hosts[0], "link set wire down")
            print(file=trainer.stdin, flush=True)
            if cut:
                wait_until(lambda: b"silent" in subprocess.check_output(status))
                streams = [*status[:-1], "workers", "--json"]
                wait_until(lambda: b'"streams": 0' in subprocess.check_output(streams))  # noqa: B023
                ip("-n", hosts[0], "link set wire up")
            assert trainer.stdout.readline().strip() == str(
                [summary(next(expected)) for _ in range(300)]
            )
        assert trainer.communicate()[0] == "grpc\n"
