import contextlib
import itertools
import subprocess
import threading

import grpc
import pytest
import trustme

import feedline as fl
from feedline.v1 import worker_pb2, worker_pb2_grpc
from feedline.wire import limits
from support import AUGMENT, COMMAND, forever

TOKENS = ["--token", "t", "--worker-token", "w", "--admin-token", "a"]


@pytest.mark.slow
def test_each_role_needs_its_own_token(servers, load, tmp_path):
    coordinator = servers.coordinator(*TOKENS)
    servers.worker(coordinator, "good", *TOKENS[:4])
    assert len(list(load(9, 3, address=coordinator.address, token="t\n"))) == 3
    for token in (None, "a", "w"):
        with pytest.raises(fl.AccessError, match="--token"):
            len(load(9, 3, address=coordinator.address, token=token))
    with fl.Admin(coordinator.address, "t") as admin, pytest.raises(fl.AccessError):
        admin.jobs()
    with fl.Admin(coordinator.address, "a") as admin:
        address = admin.workers()[0]["report"]["endpoint"]["address"]
    with grpc.insecure_channel(address) as channel:
        stub = worker_pb2_grpc.WorkerStub(channel)
        for call in (
            lambda: stub.Describe(worker_pb2.DescribeRequest()),
            lambda: list(stub.Read(iter([]))),
        ):
            with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                call()
    flags = [
        "--coordinator",
        coordinator.address,
        "--data-root",
        tmp_path,
        "--token=x",
        "--worker-token=t",
    ]
    refused = subprocess.run(
        [*COMMAND, "worker", *flags], capture_output=True, text=True, timeout=60
    )
    assert refused.returncode == 1 and "--worker-token" in refused.stderr


def test_a_trainers_token_alone_admits_no_admin(servers, load):
    server = servers.serve("--token", "t")
    assert len(load(9, 3, address=server.address, token="t")) == 3
    with (
        fl.Admin(server.address, "t") as admin,
        pytest.raises(fl.AccessError, match="--admin-token"),
    ):
        admin.jobs()


@pytest.mark.slow
def test_mutual_tls_takes_roles_from_certificates(servers, load, tmp_path):
    ours = trustme.CA()
    ours.cert_pem.write_to_path(ca := tmp_path / "ca.pem")

    def identity(name, authority=ours):
        issued = authority.issue_cert("127.0.0.1", common_name=name)
        issued.private_key_and_cert_chain_pem.write_to_path(path := tmp_path / f"{name}.pem")
        return fl.Tls(ca, path, path)

    pem = identity("feedline-worker").cert
    address = servers.serve("--tls-ca", ca, "--tls-cert", pem, "--tls-key", pem).address
    assert len(list(load(9, 3, address=address, tls=identity("anyone"), transport="grpc"))) == 3
    with fl.Admin(address, tls=identity("feedline-admin")) as admin:
        assert len(admin.workers()) == 1
    with fl.Admin(address, tls=identity("anyone")) as admin, pytest.raises(fl.AccessError):
        admin.jobs()
    for tls in (None, fl.Tls(ca), identity("stranger", trustme.CA())):
        with pytest.raises(fl.WaitTimeoutError):
            len(load(9, 3, address=address, tls=tls, timeout=0.5))


def test_a_spec_cannot_read_outside_the_data_root(servers, load, tmp_path, folder):
    server = servers.start("serve", "--listen", "127.0.0.1:0", "--data-root", tmp_path)
    for path in (folder(9), tmp_path / ".." / folder(9).name, tmp_path.parent / "absent"):
        with pytest.raises(fl.AccessError, match="--data-root"):
            len(load(path, 3, address=server.address))


@pytest.mark.slow
def test_one_job_cannot_take_all_of_a_workers_streams(servers, load, folder):
    server = servers.serve()
    other = load(9, 3, address=server.address)
    pipeline = fl.Pipeline(fl.sources.ImageFolder(folder(9)), AUGMENT).to_proto()
    opening = worker_pb2.Open(
        job="greedy", pipeline=pipeline, fingerprint=other.state_dict()["fingerprint"]
    )
    with fl.Admin(server.address) as admin:
        address = admin.workers()[0]["report"]["endpoint"]["address"]
    done = threading.Event()

    def requests():
        yield worker_pb2.ReadRequest(open=opening)
        done.wait()

    with grpc.insecure_channel(address) as channel, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        read = worker_pb2_grpc.WorkerStub(channel).Read
        streams = [read(requests()) for _ in range(limits.STREAMS_PER_JOB)]
        assert all(next(each).opened.stamp for each in streams)
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            next(read(requests()))
        assert len(list(itertools.islice(forever(other), 9))) == 9
