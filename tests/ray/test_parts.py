"""`run_parts`, which `feedline index --ray` runs on."""

import functools
import http.server
import os
import sys
import threading

import pytest
import ray

import feedline as fl
from feedline_server.tools import on_ray
from feedline_server.tools.on_ray import run_parts
from large_data import json_files
from support import command, free_ports, tokenizer_file, wait_until, write_files

pytestmark = pytest.mark.slow


def test_each_part_is_done_once_through_a_dead_node_and_an_outage(
    ray_cluster, tmp_path, monkeypatch
):
    def work(folder, part, count):
        node = ray.get_runtime_context().get_node_id()
        if part == 0 and not (folder / "held").exists():
            (folder / "node").write_text(node)
            (folder / "node").rename(folder / "held")
            threading.Event().wait()
        if part == 1 and not (folder / "failed").exists():
            (folder / "failed").touch()
            raise fl.UnavailableError("the store is busy")
        names = ("FEEDLINE_THREADS", "FEEDLINE_SHARED_INDEX", "AWS_SECRET_ACCESS_KEY")
        return part, count, *map(os.environ.get, names)

    def done(result):
        if not results:
            wait_until((tmp_path / "held").exists)
            ray_cluster.kill_node((tmp_path / "held").read_text())
        results.append(result)

    results = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_SHARED_INDEX", "index")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    run_parts(ray_cluster.address, functools.partial(work, tmp_path), 1000, done)
    assert sorted(results) == [(n, 16, "1", str(tmp_path / "index"), None) for n in range(16)]
    assert (tmp_path / "failed").exists() and not ray.is_initialized()


def test_the_command_builds_each_piece_once_for_all_hosts(ray_cluster, tmp_path):
    def pieces_after(index, host, *flags):
        flags = f"--shared-index={tmp_path / index}", *flags
        done = command("index", path, *flags, FEEDLINE_INDEX_DIR=str(tmp_path / host))
        assert done.returncode == 0, done.stderr
        return {f"{each.parent.name}/{each.name}" for each in tmp_path.glob(f"{index}/*/*/*")}

    (tmp_path / "mine.py").write_text("def is_even(sample):\n    return sample['n'] % 2 == 0\n")
    table = fl.sources.Table(write_files(tmp_path / "data", json_files(5, 40)))
    kept = table.filter("mine:is_even", ["n"])
    source = fl.sources.Packed(kept, 64, tokenizer=tokenizer_file(tmp_path), by_blocks=True)
    fl.Pipeline(source).save(path := tmp_path / "p.yaml")
    built = pieces_after("by ray", "driver", "--ray", ray_cluster.address)
    assert sum(name.startswith(("tokens/", "filter/")) for name in built) == 10
    assert built == pieces_after("by one", "another")


def test_an_error_is_raised_as_itself_and_not_retried(ray_cluster, tmp_path):
    def work(part, count):
        with open(tmp_path / "tries", "a") as tries:
            tries.write(f"{part}/{count} ")
        raise fl.SampleError("a.jpg", "it is cut off", 7)

    with pytest.raises(fl.SampleError, match=r"^a.jpg \(sample 7\): it is cut off") as caught:
        run_parts(ray_cluster.address, work, 1, print)
    assert type(caught.value) is fl.SampleError
    assert (tmp_path / "tries").read_text() == "0/1 "


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{}", "no Ray cluster answers"),
        ("ray://127.0.0.1:{}", "no Ray cluster answers"),
        ("http://127.0.0.1:{}", "not the address of a Ray cluster"),
        ("head", "not the address of a Ray cluster"),
    ],
)
def test_a_wrong_address_is_refused(address, message):
    with pytest.raises(fl.SpecError, match=message):
        run_parts(address.format(*free_ports(1)), divmod, 1, print)


def test_a_web_server_is_not_taken_for_a_cluster(monkeypatch):
    monkeypatch.setattr(on_ray, "_CONNECT_SECONDS", 0.5)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(fl.SpecError, match="may be the dashboard"):
            run_parts(f"127.0.0.1:{web.server_port}", divmod, 1, print)
        web.shutdown()


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fl.SpecError, match='its "ray" extra'):
        run_parts("auto", divmod, 1, print)
