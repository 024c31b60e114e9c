import contextlib
import itertools
import os
import socket
import stat
import subprocess
import threading

import grpc
import pytest
import trustme

import feedline as fl
from feedline.v1 import worker_pb2, worker_pb2_grpc
from feedline.wire import limits
from feedline_server.system import listening
from support import AUGMENT, COMMAND, forever, run_python

TOKENS = ["--token", "t", "--worker-token", "w", "--admin-token", "a"]
# Prints the status of a call to the coordinator, an admin call and a call to the worker.
ANOTHER_USER = """
import os, sys, grpc, grpc._channel  # Now, as Python may lie where that user cannot read.
os.setuid(54321)
coordinator, worker = sys.argv[1:]
calls = {"Coordinator/FindWorkers": coordinator, "Admin/ListJobs": coordinator}
for method, address in (calls | {"Worker/Explain": worker}).items():
    try:
        grpc.insecure_channel(address).unary_unary(f"/feedline.v1.{method}")(b"", timeout=20)
        print("OK")
    except grpc.RpcError as error:
        print(error.code().name, "--token" in error.details())
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def worker_of(server):
    with fl.Admin(server.address) as admin:
        return admin.workers()[0]["report"]["endpoint"]["address"]


@as_root
def test_with_no_token_another_user_is_refused(server):
    done = run_python(ANOTHER_USER, server.address, worker_of(server))
    assert done.stdout.splitlines() == ["PERMISSION_DENIED True"] * 3


@as_root
@pytest.mark.slow
def test_insecure_admits_another_user(servers):
    server = servers.serve("--insecure")
    done = run_python(ANOTHER_USER, server.address, worker_of(server))
    # The worker admits the call, and then finds it empty.
    assert done.stdout.splitlines() == ["OK", "OK", "INVALID_ARGUMENT False"]


@pytest.mark.slow
@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_the_owner_is_known_on_any_loopback_address(servers, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        if ":" in host:
            pytest.skip("this host has no IPv6")
    with fl.Admin(servers.coordinator(listen=f"{host}:0").address) as admin:
        assert admin.jobs() == []


@pytest.mark.slow
def test_with_no_token_unix_sockets_are_private_under_any_umask(servers, tmp_path):
    lax = ("sh", "-c", 'umask 0 && exec "$@"', "sh")
    server = servers.serve(listen=f"unix:{tmp_path}/s", prefix=lax)
    for address in (server.address, worker_of(server)):
        assert stat.S_IMODE(os.stat(address.removeprefix("unix:")).st_mode) == 0o700


@pytest.mark.parametrize("user_of", [listening.user_by_netlink, listening.user_by_search])
def test_a_socket_has_a_user_only_while_it_is_open(user_of):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert user_of(*ends) == os.geteuid()
        assert user_of(*ends) is None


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
