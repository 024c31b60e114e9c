"""Metrics, logs and `feedline top`."""

import json
import os
import pty
import signal
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from feedline_server.process.metrics import JOB_LABELS
from support import COMMAND, command, free_ports, wait_until

ODD_NAME = 'a"} 1 [bold]\\'


def scrape(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


@pytest.mark.slow
def test_metrics_count_and_their_labels_are_bounded(servers, load):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    server = servers.serve("--metrics-listen", address)
    assert len(list(load(26, 4, address=server.address, job=ODD_NAME))) == 7
    wait_until(lambda: scrape(address)["feedline_worker_samples_total", "0"] >= 26)
    assert scrape(address)["feedline_job_ranks", "live", ODD_NAME] == 1
    assert scrape(address)["feedline_worker_stage_seconds_total", "0", "decode"] > 0
    for name in [None, None, *map(str, range(JOB_LABELS + 5))]:
        len(load(26, 4, address=server.address, job=name))
    live = {k[2]: n for k, n in scrape(address).items() if k[:2] == ("feedline_job_ranks", "live")}
    assert (len(live), live["(others)"], sum(live.values())) == (JOB_LABELS + 1, 7, JOB_LABELS + 8)
    server.children()[0].kill()
    wait_until(lambda: scrape(address)["feedline_worker_restarts_total", "0"] == 1)
    taken = command("coordinator", "--listen=127.0.0.1:0", "--metrics-listen", address)
    assert taken.stderr.strip().endswith("choose another --metrics-listen")


def test_each_line_of_a_json_log_is_an_object(servers, load, capfd):
    server = servers.serve("--log-format=json", "--log-level=info")
    next(iter(load(26, 4, address=server.address, job=ODD_NAME)))
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert all({"time", "level", "message", "process"} <= line.keys() for line in lines)
    assert len({line["process"] for line in lines}) == 2
    assert [line["job"] for line in lines if line.get("event") == "rank_joined"] == [ODD_NAME]


@pytest.mark.slow
def test_top_shows_names_as_text_and_outlives_the_coordinator(servers, load):
    server = servers.serve(env={"FEEDLINE_HOST": "feedline-worker-7d9f8b6c5d-x2k4p"})
    next(iter(load(26, 4, address=server.address, job=ODD_NAME)))
    once = command("top", "--address", server.address).stdout
    assert (once.count(ODD_NAME), once.count("serving")) == (2, 1)
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "top", "--interval=0.1", "--address", server.address]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(arguments, stdout=theirs, env=environment) as top:
        os.close(theirs)

        def wait_for(text):
            shown = b""
            while text not in shown:
                shown += os.read(ours, 1 << 16)

        try:
            wait_for(ODD_NAME.encode())
            wait_for(b"7d9f8b6c5d-x2k4p-0  serving")
            server.kill()
            wait_for(b"Trying again")
            top.send_signal(signal.SIGINT)
            assert top.wait(30) == 0
        finally:
            top.kill()
            os.close(ours)
