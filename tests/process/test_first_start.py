"""A new installation compiles only what its job needs, and gives the same batches meanwhile."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
import jpegs
from comparing import TRAINING
from direct import make, source_of
from feedline_server.codecs import decode
from feedline_server.codecs.images import BASELINE, PROGRESSIVE
from support import forever, patched, summary, text_file, wait_until

# Each process that compiles in the background leaves a line, and the decoder's waits for a file.
WATCHED = """
import sys
if "feedline_server.jit.compiler" in sys.orig_argv:
    import os, time
    from feedline_server.system import child_process

    def parent_connection(real=child_process.parent_connection):
        connection = real()
        name = connection.recv()
        connection.recv = lambda: name
        with open(os.path.join(os.path.dirname(__file__), "children"), "a") as file:
            print(name[1], file=file)
        while name[1] == "_baseline" and not os.path.exists(__file__ + ".go"):
            time.sleep(0.05)
        return connection

    child_process.parent_connection = parent_connection
"""


def compiled_in(folder):
    return {path.name.split("-")[0] for path in folder.rglob("*.nbi") if "numba" not in path.name}


@pytest.mark.slow
def test_text_compiles_no_image_kernel_and_images_do_not_wait_for_their_decoder(
    servers, load, tmp_path
):
    variables = patched(tmp_path, WATCHED) | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    starting = [servers.serve(env=variables, wait=False) for _ in range(2)]
    addresses = [each.wait_ready().address for each in starting]
    text = fl.Pipeline(text_file(tmp_path / "a.txt", [3] * 9))
    assert len(list(load(text, 4, address=addresses[0]))) == 3
    assert compiled_in(tmp_path) <= {"order._feistel", "native.copy_runs", "bulk.read_each"}

    streams = [forever(load(26, 4, address=each, timeout=5)) for each in addresses]
    expected = list(map(summary, itertools.islice(forever(load(26, 4)), 20)))
    for stream in streams:
        assert list(map(summary, itertools.islice(stream, 10))) == expected[:10]
    assert "decode._baseline" not in compiled_in(tmp_path)
    (tmp_path / "sitecustomize.py.go").touch()
    wait_until(lambda: "decode._baseline" in compiled_in(tmp_path), 120)
    for stream in streams:
        assert list(map(summary, itertools.islice(stream, 10))) == expected[10:]
    children = (tmp_path / "children").read_text().split()
    assert sorted(set(children) - {"read_each"}) == ["_baseline", "make_images"]
    assert len(children) == len(set(children))


def test_while_the_decoders_compile_sound_and_damaged_jpegs_come_out_the_same(
    tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    sound = [jpegs.any_jpeg(rng, 90) for _ in range(40)]
    source = source_of(tmp_path, sound + [jpegs.damaged(rng, each) for each in sound * 10])
    theirs, failures = make(source, TRAINING)
    for form in (BASELINE, PROGRESSIVE):
        monkeypatch.setattr(decode.DECODERS[form], "is_ready", lambda: False)
    ours, failed = make(source, TRAINING)
    assert failed == failures and failed
    np.testing.assert_array_equal(ours["image"], theirs["image"])


@pytest.mark.slow
def test_a_kernel_whose_compiler_dies_is_compiled_by_its_user(tmp_path):
    dies = 'import os, sys; "feedline_server.jit.compiler" in sys.orig_argv and os._exit(9)'
    variables = os.environ | patched(tmp_path, dies) | {"NUMBA_CACHE_DIR": str(tmp_path)}
    script = "from feedline_server.storage.bulk import read_each; read_each.wait()"
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)
    assert "bulk.read_each" in compiled_in(tmp_path)
