import contextlib
import importlib.util
import os
import runpy
import signal

import pytest

import feedline as fl
from programs import etcd_server
from support import AUGMENT, Servers, image_folder

# MXNet has an environment of its own, in which only its tests run.
collect_ignore = [] if importlib.util.find_spec("mxnet") else ["gluon"]

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

_SETTINGS = (
    "FEEDLINE_",
    "SLURM_",
    "OMPI_",
    "HOROVOD_",
    "DMLC_",
    "PMI_",
    "AWS_",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_",
)
for name in list(os.environ):
    if name.startswith(_SETTINGS):
        del os.environ[name]
# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For the trainers that tests run as scripts. Any other sitecustomize comes before this one.
_HERE = os.path.dirname(__file__)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [_HERE, os.environ.get("PYTHONPATH"), f"{_HERE}/site"])
)
runpy.run_path(f"{_HERE}/site/sitecustomize.py")
# Idle threads spin by default. Beside other tests that makes a small model ten times as slow.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
os.environ["FEEDLINE_DEVICE"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the internet.


@pytest.fixture(scope="session", autouse=True)
def _private_indexes(tmp_path_factory):
    os.environ["FEEDLINE_INDEX_DIR"] = str(tmp_path_factory.mktemp("indexes"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One `feedline serve`, for the tests that do it no harm."""
    with contextlib.closing(Servers(tmp_path_factory.getbasetemp())) as servers:
        yield servers.serve("--allow-module=users_code")


@pytest.fixture
def servers(tmp_path_factory):
    with contextlib.closing(Servers(tmp_path_factory.getbasetemp())) as started:
        yield started


@pytest.fixture(scope="session")
def _etcd(tmp_path_factory):
    with etcd_server(tmp_path_factory.mktemp("etcd")) as (_, address):
        yield address


@pytest.fixture
def etcd_url(_etcd, tmp_path):
    return f"etcd://{_etcd}/{tmp_path.name}"


@pytest.fixture(params=["sqlite", "etcd"])
def state(request, tmp_path):
    """What `--state` takes, for each store."""
    return request.getfixturevalue("etcd_url") if request.param == "etcd" else str(tmp_path)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Gives a folder with that many images."""
    made = {}

    def of(count):
        if count not in made:
            made[count] = image_folder(tmp_path_factory.mktemp(f"images{count}-"), count)
        return made[count]

    return of


@pytest.fixture
def load(request, folder):
    """Makes Loaders, from a pipeline, a folder or a number of images, and closes them."""
    with contextlib.ExitStack() as stack:

        def make(data, batch_size=None, ops=AUGMENT, kind=fl.Loader, **options):
            if not isinstance(data, fl.Pipeline):
                root = folder(data) if isinstance(data, int) else data
                data = fl.Pipeline(fl.sources.ImageFolder(root), ops)
            if "address" not in options:
                options["address"] = request.getfixturevalue("server").address
            return stack.enter_context(kind(data, batch_size, **{"timeout": 60, **options}))

        yield make


@pytest.fixture
def ranks(load):
    """Makes a Loader for each rank."""
    return lambda count, *arguments, **options: [
        load(*arguments, rank=rank, world_size=count, **options) for rank in range(count)
    ]
