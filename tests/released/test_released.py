"""What a release delivered and stored, as tests/recording.py recorded it."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import feedline as fl
import stand_in
from direct import reader_of
from feedline_server.coordinator import etcd
from recording import open_loader, outside_pipelines, pickled_pipeline, stored_part, two_epochs
from support import Servers

RELEASE = Path(__file__).parent / "02ba967"
RECORDED = json.loads((RELEASE / "recorded.json").read_text())


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.slow)])
def address(request):
    servers = Servers("/")
    request.addfinalizer(servers.close)
    flags = "--device", request.param, "--allow-module=users_code"
    return servers.serve(*flags, env=stand_in.environment()).address


@pytest.mark.parametrize("name", RECORDED["pipelines"])
def test_a_pipeline_file_and_its_checkpoint_give_the_same_bytes(address, name):
    pipeline, recorded = fl.Pipeline.load(RELEASE / f"{name}.yaml"), RECORDED["pipelines"][name]
    with open_loader(pipeline, address) as loader:
        assert two_epochs(loader) == recorded["batches"]
    with open_loader(pipeline, address, 3) as loader:
        loader.load_state_dict(recorded["checkpoint"])
        assert two_epochs(loader) == recorded["resumed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED["outside"])
def test_real_data_gives_the_same_bytes(address, name):
    with open_loader(outside_pipelines()[name], address, 32) as loader:
        assert two_epochs(loader) == RECORDED["outside"][name]


def test_a_pickled_pipeline_is_whole(tmp_path):
    loaded, fresh = pickle.loads((RELEASE / "pipeline.pickle").read_bytes()), pickled_pipeline()
    loaded.save(tmp_path / "p.yaml")
    assert loaded == fresh == fl.Pipeline.load(tmp_path / "p.yaml")
    assert loaded.source.declare({"json": "text"}) == fresh.source.declare({"json": "text"})


def test_the_seek_index_is_used_and_gives_the_same_bytes(address, tmp_path):
    source = fl.sources.ImageFolder(shutil.copytree(RELEASE / "data/folder", tmp_path / "set"))
    (folder := reader_of(source).info.seeks.folder).mkdir(parents=True)
    shutil.copy(RELEASE / "000000.index", folder)
    pipeline = fl.Pipeline(source, fl.Pipeline.load(RELEASE / "training.yaml").ops)
    with open_loader(pipeline, address) as loader:
        assert two_epochs(loader) == RECORDED["pipelines"]["training"]["batches"]


@pytest.mark.slow
def test_the_coordinators_state_opens(servers, state):
    if etcd.is_url(state):
        cluster = etcd.Etcd(state, etcd.Access())
        # The leader's key went with its lease.
        keys = {key: value for key, value in RECORDED["etcd keys"].items() if key != "leader"}
        puts = [etcd.put(cluster.prefix + key, bytes.fromhex(value)) for key, value in keys.items()]
        cluster.call("kv/txn", {"success": puts})
    else:
        shutil.copy(RELEASE / "coordinator.sqlite", state)
    with fl.Admin(servers.coordinator("--state", state).address) as admin:
        recorded = RECORDED["etcd" if etcd.is_url(state) else "sqlite"]
        assert stored_part(admin.assignment("j")) == recorded
