"""Azurite and a stand-in for Google Cloud Storage, both on loopback."""

import base64
import contextlib
import hmac
import http.client
import os
import urllib.parse

from programs import program, running
from s3_mock import mock_store
from support import free_ports, wait_until

ACCOUNT, KEY = "tester", base64.b64encode(b"a-local-secret").decode()


def forget_clouds(monkeypatch, home):
    """Hides the credentials of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "STORAGE_EMULATOR_", "IDENTITY_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_CONFIG_DIR", str(home))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(home))
    monkeypatch.setenv("no_proxy", "*")


@contextlib.contextmanager
def mock_gcs(monkeypatch):
    """obstore uses Google's XML API, which has S3's listings, uploads and errors."""
    with mock_store() as store:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.url.removeprefix("http://"))
        yield store


def signature(permissions, expiry="2100-01-01T00:00:00Z"):
    """An account SAS."""
    fields = {"sp": permissions, "ss": "b", "srt": "sco", "st": "", "se": expiry}
    fields |= {"sip": "", "spr": "", "sv": "2019-12-12"}
    signed = "\n".join([ACCOUNT, *fields.values(), ""]).encode()
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed, "sha256"))
    return urllib.parse.urlencode({name: value for name, value in fields.items() if value})


@contextlib.contextmanager
def azurite(folder):
    """Gives the endpoint of an account that has the container "data"."""
    script, (port,) = program("azurite-blob", "azurite"), free_ports(1)
    flags = ["--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence", "--silent"]
    flags += ["--disableTelemetry", "--skipApiVersionCheck"]
    variables = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    variables["PATH"] = os.pathsep.join([os.path.dirname(script), os.environ["PATH"]])

    def has_made_container():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        connection = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.suppress(ConnectionError), contextlib.closing(connection):
            connection.request("PUT", f"/{ACCOUNT}/data?restype=container&{signature('cw')}")
            assert connection.getresponse().status == 201
            return True
        return False

    with running([script, *flags], folder / "log", cwd=folder, env=variables) as process:
        wait_until(has_made_container, 120)
        yield f"http://127.0.0.1:{port}/{ACCOUNT}"
