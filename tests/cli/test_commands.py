import json
import os
import signal
import subprocess

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import feedline as fl
from feedline.v1 import worker_pb2, worker_pb2_grpc
from feedline.wire import layout
from support import (
    AUGMENT,
    command,
    encode,
    forever,
    has_ended,
    patched,
    picture,
    record,
    summary,
    wait_until,
)


def worker_address(server):
    with fl.Admin(server.address) as admin:
        return admin.workers()[0]["report"]["endpoint"]["address"]


def test_health_and_reflection(server):
    for address, name in [(server.address, "Admin"), (worker_address(server), "Worker")]:
        with grpc.insecure_channel(address) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert reply.status == reply.SERVING
            database = ProtoReflectionDescriptorDatabase(channel)
            assert f"feedline.v1.{name}" in database.get_services()
            assert database.FindFileContainingSymbol(f"feedline.v1.{name}").service[0].name == name


def test_generated_stubs_alone_can_read_a_batch(server, folder, load):
    pipeline = fl.Pipeline(fl.sources.ImageFolder(folder(9)), AUGMENT).to_proto()
    with grpc.insecure_channel(worker_address(server)) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        fingerprint = stub.Describe(worker_pb2.DescribeRequest(pipeline=pipeline)).fingerprint
        requests = [
            {"open": {"job": "plain", "pipeline": pipeline, "fingerprint": fingerprint}},
            {"batch_request": {"id": 1, "bounds": [4, 0], "num_shards": 1, "shards": [0]}},
            {"batch_request": {"id": 2, "bounds": [0, 1 << 40], "num_shards": 1, "shards": [0]}},
            {"batch_request": {"id": 3, "bounds": [0, 4], "num_shards": 1, "shards": [0]}},
        ]
        _, unordered, huge, good, data = stub.Read(worker_pb2.ReadRequest(**r) for r in requests)
    assert "must ascend" in unordered.response.error.message
    assert "batch size" in huge.response.error.message
    columns = layout.unpack(np.frombuffer(data.data, np.uint8), good.response.columns)
    assert (columns["image"] == next(iter(load(9, 4, shuffle=False)))["image"]).all()


@pytest.mark.slow
def test_each_command_stops_cleanly_on_sigterm_while_in_use(servers, load, tmp_path, state, capfd):
    coordinator = servers.coordinator("--state", state)
    worker, both = servers.worker(coordinator, "w"), servers.serve(listen=f"unix:{tmp_path}/s")
    for each in (coordinator, both):
        next(iter(load(26, 2, address=each.address)))
    for each in (worker, coordinator, both):
        children = each.children()
        each.process.send_signal(signal.SIGTERM)
        assert each.process.wait(10) == 0
        assert all(map(has_ended, children))
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_four_workers_give_the_bytes_of_one_and_all_take_part(servers, load, tmp_path):
    (tmp_path / "a.rec").write_bytes(b"".join(record(encode(picture(n)), n) for n in range(50)))
    pipeline = fl.Pipeline(fl.sources.RecordIO(tmp_path / "a.rec"), AUGMENT)
    address = servers.serve("--workers", 4).address
    four = load(pipeline, 4, address=address)
    one = load(pipeline, 4)

    def compare_an_epoch():
        assert list(map(summary, four)) == list(map(summary, one))
        return len(four.stats()["workers"]) == 4

    wait_until(compare_an_epoch)
    os.utime(tmp_path / "a.rec", (1, 1))
    four, one = load(pipeline, 4, address=address), load(pipeline, 4)
    wait_until(compare_an_epoch)


@pytest.mark.slow
def test_admin_prints_tables_and_json(server, load):
    loader = load(26, 2, job="[bold]x", num_shards=2)
    next(iter(loader))
    admin = ["admin", "--address", server.address]
    assert "[bold]x" in command(*admin, "jobs").stdout
    (worker,) = json.loads(command(*admin, "workers", "--json").stdout)
    assert (
        "moved"
        in command(*admin, "reassign", "[bold]x", "--shard=1", "--worker", worker["name"]).stdout
    )
    assert "(pinned)" in command(*admin, "assignment", "[bold]x").stdout
    assert json.loads(command(*admin, "--json", "rebalance", "[bold]x").stdout)["changed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("admin --address {address} assignment nothing", "there is no job 'nothing'"),
        ("admin --address unix:{folder}/absent jobs", "no coordinator answers"),
        ("coordinator --listen nonsense", "host:port or unix:PATH"),
        ("coordinator --listen {address}", "it is in use"),
        ("coordinator --listen 0.0.0.0:0", "--insecure"),
        ("serve --listen [::]:0 --data-root {folder}", "--insecure"),
        ("coordinator --token a --admin-token a", "must all differ"),
        ("serve --data-root {folder} --buffer-bytes lots", "not a size"),
    ],
)
def test_a_mistake_gives_one_line(server, tmp_path, arguments, message):
    done = command(*arguments.format(address=server.address, folder=tmp_path).split())
    assert done.returncode != 0
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_second_server_cannot_take_a_socket_or_a_state(servers, tmp_path):
    first = servers.coordinator("--state", tmp_path, listen=f"unix:{tmp_path}/s")
    assert "another server" in command("coordinator", "--listen", first.address).stderr
    assert "locked" in command("coordinator", "--listen=127.0.0.1:0", "--state", tmp_path).stderr


def test_threads_follow_the_cgroups_quota(servers, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("making a mount namespace needs root")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("with one core, a quota changes nothing")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    contained = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {tmp_path} /sys/fs/cgroup && exec "$@"',
        "sh",
    ]
    with fl.Admin(servers.serve(prefix=contained).address) as admin:
        assert wait_until(lambda: admin.workers()[0]["report"]["threads"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "threads"), [((), [5, 6, 6]), (("--cache-bytes=1GB",), [17]), (("--threads=9",), [9])]
)
def test_many_cores_get_several_processes(servers, load, tmp_path, flags, threads):
    env = patched(tmp_path, "import joblib; joblib.cpu_count = lambda: 17")
    server = servers.serve(*flags, env=env)
    assert list(map(summary, load(26, 4, address=server.address))) == list(
        map(summary, load(26, 4))
    )
    with fl.Admin(server.address) as admin:
        assert [worker["report"]["threads"] for worker in admin.workers()] == threads


@pytest.mark.slow
def test_so_does_the_private_server(load, monkeypatch):
    monkeypatch.setenv("FEEDLINE_THREADS", "9")
    batches = forever(loader := load(26, 4, address=None))
    wait_until(lambda: next(batches) and len(loader.stats()["workers"]) == 2)
