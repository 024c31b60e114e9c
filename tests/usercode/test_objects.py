"""Lambdas, closures, instances and a notebook's code, which only a private server takes."""

import functools
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
import users_code
from direct import sound
from feedline.v1 import worker_pb2, worker_pb2_grpc
from feedline.wire.auth import Credentials
from feedline.wire.channel import connect
from support import run_python

sources, ops = fl.sources, fl.ops


class Squares:
    def __init__(self, size):
        self.values = np.arange(size) ** 2

    def __len__(self):
        return len(self.values)

    def __getitem__(self, number):
        return {"label": self.values[number]}

    def negated(self, sample, rng):
        return {"label": -sample["label"]}


@pytest.fixture
def labels(load):
    def of(source, *steps):
        loader = load(fl.Pipeline(source, steps), 100, address=None, shuffle=False)
        return next(iter(loader))["label"].tolist()

    return of


@pytest.mark.slow
def test_lambdas_closures_methods_and_instances(labels):
    source = sources.Dataset(squares := Squares(5))
    steps = [ops.Map(lambda s, rng: {"label": s["label"] + k}) for k in (1, 20)]  # noqa: B023
    assert labels(source, *steps, ops.Map(squares.negated)) == [-21, -22, -25, -30, -37]
    odd = source.filter(lambda sample: sample["label"] % 2, ["label"])
    assert labels(odd, ops.Map(functools.partial(users_code.shift, by=2))) == [3, 11]
    assert labels(odd, ops.Map("users_code:shift", args={"by": np.int64(1), "names": {1: 2}})) == [
        3,
        11,
    ]
    made = [sources.Dataset(lambda size: [{"label": size}], size=n) for n in range(4)]
    assert labels(sources.Concat([*made, sources.Dataset([{"label": 9}])])) == [0, 1, 2, 3, 9]


def test_plain_arguments_go_to_any_server_and_into_a_file(folder, tmp_path):
    step = ops.Map(users_code.shift, args={"by": 5, "names": ("a", "b")})
    pipeline = fl.Pipeline(sources.ImageFolder(folder(3)), [step])
    assert sound(pipeline.source, [step])["label"].tolist() == [7, 8, 9]
    pipeline.save(tmp_path / "p.yaml")
    assert fl.Pipeline.load(tmp_path / "p.yaml") == pipeline


@pytest.mark.slow
def test_a_filter_runs_once_for_all_the_ranks_and_epochs(ranks, tmp_path):
    def is_large(sample):
        with open(tmp_path / "calls", "a") as file:
            file.write(".")
        return sample["label"] > 9

    pipeline = fl.Pipeline(sources.Dataset(Squares(10)).filter(is_large, ["label"]))
    loaders = ranks(2, pipeline, 1, address=None)
    assert sum(len(batch.ids) for _ in range(2) for each in loaders for batch in each) == 12
    assert (tmp_path / "calls").stat().st_size == 10


def test_a_shared_server_and_a_file_take_no_object_and_say_what_to_do(load, server, tmp_path):
    pipeline = fl.Pipeline(sources.Dataset(Squares(3)))
    assert pickle.loads(pickle.dumps(pipeline))._attached == pipeline._attached
    with pytest.raises(
        fl.SpecError, match=r"top level of a module.*--allow-module.*private server"
    ):
        len(load(pipeline, 1))
    with pytest.raises(fl.SpecError, match=r"cannot be saved in a pipeline file. Put the code"):
        pipeline.save(tmp_path / "p.yaml")
    assert not (tmp_path / "p.yaml").exists()
    message = pipeline.to_proto()
    message.source.dataset.factory = "users_code:pictures"
    with fl.Admin(server.address) as admin:
        port = admin.workers()[0]["report"]["endpoint"]["address"].rpartition(":")[2]
    refused = pytest.raises(Exception, match="cannot be run by a shared server")
    with connect(f"127.0.0.1:{port}", Credentials()) as channel, refused:
        worker_pb2_grpc.WorkerStub(channel).Describe(worker_pb2.DescribeRequest(pipeline=message))


def test_what_cannot_be_sent_or_indexed_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(
        fl.SpecError, match=r"<lambda> cannot be sent .*lock.*when it is first used"
    ):
        ops.Map(lambda sample, rng: lock)
    with pytest.raises(fl.SpecError, match=r"__len__ and __getitem__.* not a generator"):
        sources.Dataset(n for n in range(3))


@pytest.mark.slow
def test_an_error_blames_the_code_and_pickles_go_with_their_loader(load, folder):
    step = ops.Map(lambda sample, rng: {"label": 1 // int(sample["label"])})
    loader = load(fl.Pipeline(sources.ImageFolder(folder(3)), [step]), 3, address=None)
    with pytest.raises(
        fl.SampleError, match=r"(?s)<lambda> raised.*ZeroDiv.*Fix that code"
    ) as caught:
        next(iter(loader))
    assert "Repair" not in str(caught.value)
    kept = Path(loader._session._fetcher._service.private._folder, *step._attached)
    assert kept.exists()
    loader.close()
    assert not kept.exists()


TRAINER = """
import json, sys, time
import numpy as np
import feedline as fl

class Large:
    made_at = time.time()
    def __init__(self): self.rows = np.arange(150_000_000 // 8).reshape(10, -1)
    def __len__(self): return len(self.rows)
    def __getitem__(self, n): return {"label": self.rows[n, 0] // self.rows.shape[1]}

def scaled(sample, rng): return {"label": sample["label"] * FACTOR}

FACTOR = 10
with fl.Loader(fl.Pipeline(fl.sources.Dataset(Large()), [fl.ops.Map(scaled)]), 6) as loader:
    if sys.argv[1:]:
        loader.load_state_dict(json.loads(sys.argv[1]))
    print(*next(iter(loader))["label"])
    print(json.dumps(loader.state_dict()))
"""


@pytest.mark.slow
def test_a_large_object_from_a_prompt_resumes_in_a_script_with_no_guard(tmp_path):
    first, state = run_python(TRAINER).stdout.splitlines()
    (tmp_path / "train.py").write_text(TRAINER)
    second = subprocess.check_output([sys.executable, tmp_path / "train.py", state], text=True)
    seen = f"{first} {second.splitlines()[0]}".split()
    assert sorted(map(int, seen)) == list(range(0, 100, 10))


@pytest.mark.slow
def test_a_transform_in_a_closure_is_seeded_for_each_sample(load, folder):
    albumentations = pytest.importorskip("albumentations")
    noise = albumentations.Compose([albumentations.GaussNoise(p=1)])
    step = ops.Map(lambda sample, rng: noise(image=sample["image"]))
    pipeline = fl.Pipeline(sources.ImageFolder(folder(1)).repeat(4), [ops.Resize((9, 9)), step])
    (whole,), singly = load(pipeline, 4, address=None), list(load(pipeline, 1, address=None))
    np.testing.assert_array_equal(whole["image"], [each["image"][0] for each in singly])
    assert len({each.tobytes() for each in whole["image"]}) == 4


SHADOWING = """
import feedline as fl

def scale(sample, rng): return {"x": 1}
def build(transform): return transform

if __name__ == "__main__":
    def scale(sample, rng): return {"x": 2}
    def transform(sample, rng): return {"x": sample["x"] + 1}
    steps = [fl.ops.Map(scale), fl.ops.Map(build(transform))]
    print(*next(iter(fl.Loader(fl.Pipeline(fl.sources.Dataset([{"x": 0}]), steps), 1)))["x"])
"""


@pytest.mark.slow
def test_a_function_under_the_guard_is_not_mistaken_for_another_of_its_name(tmp_path):
    (tmp_path / "train.py").write_text(SHADOWING)
    assert subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True) == "3\n"
