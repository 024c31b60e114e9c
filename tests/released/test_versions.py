"""Clients and workers of different versions, and requests that a worker cannot understand."""

import os
import subprocess

import grpc
import pytest

import feedline as fl
from feedline.v1 import worker_pb2, worker_pb2_grpc
from support import AUGMENT, ROOT, run_python, summary

LATEST_RELEASE = "5d28394"
# Field 99, with the value 1.
UNKNOWN = b"\x98\x06\x01"
OLD_TRAINER = """
import sys, feedline as fl
from support import AUGMENT, summary
address, root = sys.argv[1:]
print(fl.__file__)
for transport, ops in (("shm", []), ("grpc", [fl.ops.Map("users_code:invert")])):
    pipeline = fl.Pipeline(fl.sources.ImageFolder(root), AUGMENT + ops)
    options = dict(address=address, transport=transport, job=f"old-{transport}", world_size=2)
    ranks = [fl.Loader(pipeline, 4, rank=rank, **options) for rank in range(2)]
    for loader in ranks:
        next(iter(loader))
        loader.set_epoch(3)
        print([summary(batch) for batch in loader])
    assert len(fl.Admin(address).assignment(f"old-{transport}")["shards"]) == 2
"""


@pytest.fixture
def worker(server):
    with fl.Admin(server.address) as admin:
        address = admin.workers()[0]["report"]["endpoint"]["address"]
    with grpc.insecure_channel(address) as channel:
        yield channel


@pytest.mark.slow
def test_a_released_client_gets_the_same_batches(server, ranks, folder, tmp_path):
    release = LATEST_RELEASE
    archive = subprocess.run(["git", "archive", release, "client"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks commit {release}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    variables = {"PYTHONPATH": f"{tmp_path}/client:{os.environ['PYTHONPATH']}"}
    done = run_python(OLD_TRAINER, server.address, folder(26), env=os.environ | variables)
    origin, *epochs = done.stdout.splitlines()
    loaders = ranks(2, 26, 4) + ranks(2, 26, 4, [*AUGMENT, fl.ops.Map("users_code:invert")])
    for loader in loaders:
        loader.set_epoch(3)
    assert origin.startswith(str(tmp_path))
    assert epochs == [str(list(map(summary, loader))) for loader in loaders]


@pytest.mark.parametrize(
    "part_of",
    [
        lambda pipeline: pipeline,
        lambda pipeline: pipeline.source.image_folder,
        lambda pipeline: pipeline.ops[0].random_flip,
        lambda pipeline: pipeline.ops[1].random_apply.ops[0].random_flip,
        lambda pipeline: pipeline.ops.add(),
    ],
)
def test_what_a_worker_does_not_know_is_refused_with_both_versions(worker, folder, part_of):
    ops = [fl.ops.RandomFlip(), fl.ops.RandomApply([fl.ops.RandomFlip()])]
    pipeline = fl.Pipeline(fl.sources.ImageFolder(folder(9)), ops).to_proto()
    part_of(pipeline).MergeFromString(UNKNOWN)
    stub, caller = worker_pb2_grpc.WorkerStub(worker), worker_pb2.Caller(version="7.1.0")
    opening = worker_pb2.Open(job="later", pipeline=pipeline, caller=caller)
    for call in (
        lambda: stub.Describe(worker_pb2.DescribeRequest(pipeline=pipeline, caller=caller)),
        lambda: next(stub.Read(iter([worker_pb2.ReadRequest(open=opening)]))),
    ):
        with pytest.raises(grpc.RpcError, match=f"{fl.__version__}.*field 99.*7.1.0"):
            call()


def test_an_order_that_it_does_not_know_is_refused_too(worker, load, folder):
    pipeline = fl.Pipeline(fl.sources.ImageFolder(folder(9)), AUGMENT).to_proto()
    fingerprint = load(9, 3).state_dict()["fingerprint"]
    opening = worker_pb2.Open(job="later", pipeline=pipeline, fingerprint=fingerprint)
    batch_request = worker_pb2.BatchRequest(id=1, bounds=[0, 3], num_shards=1, shards=[0])
    batch_request.order.MergeFromString(UNKNOWN)
    requests = [
        worker_pb2.ReadRequest(open=opening),
        worker_pb2.ReadRequest(batch_request=batch_request),
    ]
    _, response = worker_pb2_grpc.WorkerStub(worker).Read(iter(requests))
    assert "field 99 of Order" in response.response.error.message


@pytest.mark.parametrize("depth", [9, 200, 5000])
def test_ops_that_are_nested_too_deep_are_a_spec_error(tmp_path, depth):
    with pytest.raises(fl.SpecError, match="nested over 8 deep"):
        op = fl.ops.RandomFlip()
        for _ in range(depth):
            op = fl.ops.RandomApply([op])
    ops = "[{random_apply: {ops: " * depth + "[random_flip]" + "}}]" * depth
    (tmp_path / "deep.yaml").write_text(f"source: {{image_folder: {{root: a}}}}\nops: {ops}\n")
    with pytest.raises(fl.SpecError, match=r"deep.yaml.* nested"):
        fl.Pipeline.load(tmp_path / "deep.yaml")


def test_a_request_that_is_nested_past_protobufs_limit_is_refused(worker):
    request = worker_pb2.DescribeRequest()
    ops = request.pipeline.ops
    for _ in range(200):
        ops = ops.add().random_apply.ops
    with pytest.raises(grpc.RpcError, match="nested over 8 deep"):
        worker_pb2_grpc.WorkerStub(worker).Describe(request)
