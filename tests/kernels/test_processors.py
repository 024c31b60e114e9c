"""Workers on different processors must give the same bytes, though their kernels differ."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import hashlib, pathlib, sys
import numpy as np
import feedline as fl, jpegs
from direct import images_of, source_of
from feedline_server.codecs.decode import BASELINE, DECODERS

DECODERS[BASELINE].wait()
rng = np.random.default_rng(0)
files = [jpegs.any_jpeg(rng) for _ in range(80)]
source = source_of(pathlib.Path(sys.argv[1]), [each for each in files if b"\\xff\\xc2" not in each])
for ops in [], [fl.ops.RandomResizedCrop((37, 21))], [fl.ops.Resize(170, interpolation="bicubic")]:
    print(*(hashlib.sha256(each).hexdigest() for each in images_of(source, ops)))
"""


@pytest.mark.slow
def test_narrower_vectors_give_the_same_pixels(tmp_path):
    def printed(name, **variables):
        command = [sys.executable, "-c", PROGRAM, tmp_path / name]
        return subprocess.check_output(command, env=os.environ | variables).split()

    own = printed("own")
    assert len(set(own)) > 100
    assert printed("generic", NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == own
