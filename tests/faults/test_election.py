"""Replicas of the coordinator, with a real etcd."""

import contextlib
import select
import subprocess

import grpc
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import feedline as fl
from feedline.v1.state_pb2 import JobRecord, Record
from feedline_server.coordinator import etcd
from feedline_server.coordinator.etcd import Access, Etcd, EtcdStore, delete
from feedline_server.coordinator.records import Fact
from programs import etcd_server
from support import COMMAND, free_ports, wait_until

# Stated in the docs.
TAKEOVER_SECONDS = 15


def elected(url):
    return contextlib.closing(EtcdStore(Etcd(url, Access()), etcd.stand(Etcd(url, Access()))))


def job(version):
    return [Fact(Record(job=JobRecord(name="j", version=version)))]


def is_ready(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, contextlib.suppress(grpc.RpcError):
        return (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )


def states(admin):
    with contextlib.suppress(fl.UnavailableError):
        return [rank["state"] for job in admin.jobs() for rank in job["ranks"]]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "suspend", "terminate"])
def test_another_replica_takes_over_with_every_move(servers, ranks, etcd_url, fault):
    (health,), addresses = free_ports(1), [f"127.0.0.1:{port}" for port in free_ports(2)]
    leader = servers.coordinator("--state", etcd_url, listen=addresses[0])
    flags = ("--state", etcd_url, f"--health-listen=127.0.0.1:{health}")
    standby = servers.coordinator(*flags, listen=addresses[1], wait=False)
    leader.address = both = ",".join(reversed(addresses))
    servers.workers(leader, "a", "b")
    wait_until(lambda: is_ready(health))
    loaders = ranks(2, 26, 4, address=both, job="j", num_shards=4, max_batch_size=6)

    def totals():
        return [sum(len(batch.ids) for batch in each) for each in loaders]

    with fl.Admin(both) as admin:
        assert totals() == [13, 13]
        admin.reassign("j", 1, rank=0)
        admin.reassign("j", 3, worker="b")
        before = admin.assignment("j")
        getattr(first := psutil.Process(leader.process.pid), fault)()
        assert totals() == [20, 6]
        assert select.select([standby.process.stdout], [], [], TAKEOVER_SECONDS)[0]
        wait_until(lambda: states(admin) == ["live", "live"])
        assert admin.assignment("j") == before
        if fault == "suspend":
            first.resume()
        wait_until(lambda: rebalanced(admin))
        assert totals() == [13, 13]
        if fault == "suspend":  # The deposed one stood by, and now learns what it missed.
            after = admin.assignment("j")
            standby.process.terminate()
            standby.process.wait()
            wait_until(lambda: states(admin))
            assert admin.assignment("j") == after


def rebalanced(admin):
    # A rank that is known only from the store has yet to come back.
    with contextlib.suppress(fl.RefusedError, fl.UnavailableError):
        return admin.rebalance("j")


def test_a_deposed_leader_cannot_write_whatever_its_clock_says(etcd_url, monkeypatch):
    monkeypatch.setattr(etcd.Term, "check", lambda _: None)
    cluster = Etcd(etcd_url, Access())
    with elected(etcd_url) as old:
        old.write(job(1))
        assert etcd.stand(cluster) is None
        cluster.call("kv/txn", {"success": [delete(*[cluster.prefix + "leader"] * 2)]})
        with pytest.raises(etcd.DeposedError):
            old.write(job(2))
        with elected(etcd_url) as new:
            with pytest.raises(etcd.DeposedError):
                old.write(job(2))
            assert new.read() == [job(1)[0].record]


def test_a_write_whose_answer_is_lost_counts_once_and_cannot_come_back(etcd_url, monkeypatch):
    sent, call = [], Etcd.call

    def lossy(cluster, path, request):
        answer = call(cluster, path, request)
        if "failure" in request:
            sent.append(request)
            if len(sent) == 1:
                raise fl.UnavailableError("the answer was lost")
        return answer

    with elected(etcd_url) as store:
        monkeypatch.setattr(Etcd, "call", lossy)
        store.write(job(1))
        store.write(job(2))
        call(Etcd(etcd_url, Access()), "kv/txn", sent[0])
        assert (len(sent), store.read()) == (3, [job(2)[0].record])


@pytest.mark.slow
def test_training_goes_on_while_etcd_is_frozen(servers, checked, tmp_path):
    with etcd_server(tmp_path) as (process, address):
        # The first member is one that is down.
        server = servers.serve("--state", f"etcd://127.0.0.1:{free_ports(1)[0]},{address}")
        _, go_on = checked(server.address, job="j")
        go_on(5)
        with fl.Admin(server.address) as admin:
            psutil.Process(process.pid).suspend()
            wait_until(lambda: states(admin) is None)
            go_on()
            psutil.Process(process.pid).resume()
            wait_until(lambda: states(admin) == ["live"])
            go_on()


def test_etcd_under_mutual_tls(servers, tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    ca, cert, key = (tmp_path / name for name in ("ca", "cert", "key"))
    for blob, path in (
        (authority.cert_pem, ca),
        (leaf.cert_chain_pems[0], cert),
        (leaf.private_key_pem, key),
    ):
        blob.write_to_path(path)
    flags = [f"--trusted-ca-file={ca}", f"--cert-file={cert}", f"--key-file={key}"]
    with etcd_server(tmp_path, *flags, "--client-cert-auth", scheme="https") as (_, address):
        url, files = f"etcds://{address}", ("--etcd-ca", ca, "--etcd-cert", cert, "--etcd-key", key)
        with fl.Admin(servers.coordinator("--state", url, *files).address) as admin:
            assert admin.jobs() == []
        with pytest.raises(fl.UnavailableError):
            etcd.stand(Etcd(url, Access(fl.Tls(ca))))


@pytest.mark.slow
def test_etcd_with_users(servers, tmp_path):
    with etcd_server(tmp_path) as (_, address):
        cluster = Etcd(url := f"etcd://{address}", Access())
        cluster.call("auth/user/add", {"name": "root", "password": "a secret"})
        cluster.call("auth/user/grant", {"user": "root", "role": "root"})
        cluster.call("auth/enable", {})
        with pytest.raises(fl.UnavailableError, match="invalid user ID or password"):
            etcd.stand(Etcd(url, Access(None, "root", "wrong")))
        flags, variables = (
            ("--state", url, "--etcd-user=root"),
            {"FEEDLINE_ETCD_PASSWORD": "a secret"},
        )
        coordinator = servers.coordinator(*flags, env=variables)
        servers.worker(coordinator, "w")
        with fl.Admin(coordinator.address) as admin:
            assert admin.drain("w")["state"] == "draining"


@pytest.mark.slow
@pytest.mark.parametrize("state", ["redis://127.0.0.1", "etcd://", "etcd://127.0.0.1:port", "down"])
def test_a_wrong_state_is_one_line(state):
    state = state.replace("down", f"etcd://127.0.0.1:{free_ports(1)[0]}")
    command = [*COMMAND, "coordinator", "--listen=127.0.0.1:0", "--state", state]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "etcd" in done.stderr
