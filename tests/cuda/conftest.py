import os
import shutil

import pytest

from feedline_server.backends.choose import choose_backend
from feedline_server.backends.cuda import findings
from host_lane import Card, build_shim


@pytest.fixture(autouse=True)
def _needs_a_gpu(request):
    if request.node.get_closest_marker("gpu") and (
        fault := findings.first_fault(findings.driver())
    ):
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(fault)


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("running the kernel on the CPU needs g++")
    return build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def card(shim):
    return Card(shim)


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """The same tests run through the shim and, where there is one, on a GPU."""
    if request.param == "gpu":
        return choose_backend("cuda", 2 << 30, 4)
    return request.getfixturevalue("card").backend()
