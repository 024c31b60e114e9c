"""gs:// against a stand-in, and az:// against Azurite. Every client is given a local endpoint."""

import json
import os

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import feedline as fl
from cloud_mock import ACCOUNT, KEY, azurite, forget_clouds, mock_gcs, signature
from feedline_server.storage.objects import Objects
from feedline_server.storage.stores import cloud
from s3_mock import mock_store
from seaweed import WEED, s3_server
from support import encode, picture, summary, tar_file, write_files
from web_mock import Web, mock_hub, serving

DATA = bytes(range(200))
# It warns of files from strangers, and this one is the worker's own.
pytestmark = pytest.mark.filterwarnings("ignore:The load_credentials_from_file")


@pytest.fixture(autouse=True)
def _no_clouds(monkeypatch, tmp_path):
    forget_clouds(monkeypatch, tmp_path)
    monkeypatch.setitem(cloud._RETRIES, "max_retries", 1)


@pytest.fixture
def gcs(monkeypatch):
    with mock_gcs(monkeypatch) as store:
        store.objects["set/a"] = DATA
        yield store


@pytest.fixture(scope="module")
def _azurite(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture
def azure(_azurite, monkeypatch):
    connection = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={_azurite};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    return _azurite


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    if not WEED:
        pytest.skip("this needs weed: make .venvs/seaweedfs/.installed")
    with s3_server(tmp_path_factory.mktemp("weed")) as (_, _, variables):
        for variable in variables.items():
            monkeypatch.setenv(*variable)
        yield


def read(url):
    return Objects(["gs://", "az://"]).stream(url).read()


def put(url, data, folder):
    (file := folder / "upload").write_bytes(data)
    Objects([url]).put(url, file)


@pytest.mark.parametrize(
    ("fixture", "top"),
    [
        ("gcs", "gs://data/cycle"),
        pytest.param("azure", "az://data/cycle", marks=pytest.mark.slow),
        pytest.param("s3", "s3://data/cycle", marks=pytest.mark.slow),
    ],
)
def test_objects_are_written_listed_read_and_deleted(request, tmp_path, fixture, top):
    request.getfixturevalue(fixture)
    objects, large = Objects([top]), np.random.default_rng(0).bytes(9 << 20)
    files = {"a b+%2F#é?": DATA, "empty": b"", "large": large}
    for name, data in files.items():
        put(f"{top}/sub/{name}", data, tmp_path)
    assert objects.entries(top, bool) == (["sub"], {})
    assert [objects.is_folder(top + rest) for rest in ("", "/su", "/sub/empty")] == [1, 0, 0]
    listed = objects.entries(f"{top}/sub", bool)[1]
    assert listed == {name: objects.version(f"{top}/sub/{name}") for name in files}
    for name, data in files.items():
        url = f"{top}/sub/{name}"
        assert objects.fetch(url, listed[name], 0, len(data)) == data
        assert objects.identity(url)[0] == ("" if fixture == "s3" else url)
    put(url, large[::-1], tmp_path)
    with pytest.raises(fl.DataChangedError):
        objects.fetch(url, listed[name], 5, 10)
    for _ in range(2):
        objects.delete(url)
    assert not objects.exists(url)
    for outside in (f"{top}2/a", f"{top}/../a"):
        with pytest.raises(fl.AccessError, match="--data-root"):
            objects.put(outside, tmp_path / "upload")


@pytest.mark.slow
def test_loaders_get_what_the_disk_gives(gcs, azure, monkeypatch, tmp_path, servers, load):
    import pyarrow as pa
    import pyarrow.parquet as pq

    disk = write_files(tmp_path / "set", {f"{n % 2}/{n}.jpg": encode(picture(n)) for n in range(6)})
    for n in range(2):
        tar_file(tmp_path / f"{n}.tar", {f"{n}{k}.jpg": encode(picture(k)) for k in range(3)})
        pq.write_table(pa.table({"n": range(n, 9, 2)}), tmp_path / f"{n}.parquet")
    paths = [*disk.rglob("*.jpg"), *tmp_path.glob("[01].*")]
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in paths}
    with mock_hub(monkeypatch, tmp_path) as hub, serving(Web()) as site:
        hub.commit(files)
        site.files = gcs.objects = files
        for name, data in files.items():
            put(f"az://data/load/{name}", data, tmp_path)
        tops = ["gs://data", "az://data/load", "hf://datasets/o/n", site.url]
        address = servers.serve(*(f"--data-root={top}" for top in tops)).address

        def batches(source):
            loader = load(fl.Pipeline(source), 4, address=address, seed=1)
            return list(map(summary, loader))

        for make, places in [
            (lambda top: fl.sources.WebDataset(f"{top}/{{0,1}}.tar", {"image": "jpg"}), tops),
            (lambda top: fl.sources.Table(f"{top}/{{0,1}}.parquet"), tops),
            (lambda top: fl.sources.ImageFolder(f"{top}/set"), tops[:3]),
        ]:
            expected = batches(make(tmp_path))
            assert expected and [batches(make(top)) for top in places] == [expected] * len(places)


def test_google_lists_by_pages_and_an_emulator_gets_no_credentials(gcs, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none"))
    gcs.objects, gcs.page_size = {f"set/{n}": b"x" for n in range(7)} | {"set/": b""}, 3
    assert len(Objects(["gs://data"]).entries("gs://data/set", bool)[1]) == 7
    assert [request["authorization"] for request in gcs.requests] == [None] * 3


@pytest.mark.parametrize(
    ("refusal", "error", "reason"),
    [
        ((403, "AccessDenied"), fl.AccessError, "AccessDenied.*allow it.*GOOGLE_APPLICATION"),
        ((401, "AuthenticationRequired"), fl.AccessError, "renew.*gcloud auth"),
        ((429, "TooManyRequests"), fl.UnavailableError, "429"),
        ((503, "ServiceUnavailable"), fl.UnavailableError, "503"),
    ],
)
def test_googles_refusals_and_outages_are_told_apart(gcs, refusal, error, reason):
    gcs.refusal = lambda request: refusal
    with pytest.raises(error, match=reason):
        read("gs://data/set/a")


@pytest.mark.parametrize("length", [200, None])
def test_an_object_that_google_would_unpack_is_refused(monkeypatch, length):
    with serving(Web(has_tls=False)) as store:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", store.url)
        store.files["data/a"], store.has_ranges = DATA, False
        store.headers = {"Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT", "Content-Length": length}
        with pytest.raises(fl.DataError, match="Content-Encoding"):
            read("gs://data/a")


@pytest.fixture
def issuer(gcs, monkeypatch):
    """Gives out tokens, which the store now asks for."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_BASE_URL", gcs.url)
    with serving(Web(has_tls=False)) as issuer:
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, issuer.url.removeprefix("http://"))
        issuer.token, stale = "first", (401, "AuthenticationRequired")
        issuer.answer = lambda request: (
            200,
            {},
            json.dumps({"access_token": issuer.token, "expires_in": 3600}).encode(),
        )
        gcs.refusal = lambda r: r["authorization"] != f"Bearer {issuer.token}" and stale
        yield issuer


def service_account(issuer, folder):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "client_email": "t@localhost", "project_id": "p"}
    return account | {"private_key": key.decode(), "token_uri": f"{issuer.url}/token"}


def federated_account(issuer, folder):
    (folder / "subject").write_text("me")
    account = {"type": "external_account", "audience": "local", "subject_token_type": "jwt"}
    source = {"file": str(folder / "subject")}
    return account | {"token_url": f"{issuer.url}/token", "credential_source": source}


@pytest.mark.parametrize("account", [service_account, federated_account, None])
def test_googles_credentials_are_found_and_renewed(issuer, monkeypatch, tmp_path, account):
    """With no file, they are the machine's."""
    if account:
        name = "key" if account is service_account else "application_default_credentials"
        (file := tmp_path / f"{name}.json").write_text(json.dumps(account(issuer, tmp_path)))
    if account is service_account:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    objects = Objects(["gs://"])
    for issuer.token in ("first", "second"):
        assert objects.stream("gs://data/set/a").read() == DATA
    assert [request.path == "/token" for request in issuer.requests] == [bool(account)] * 2
    issuer.fault = lambda request: (400, {}, b'{"error": "invalid_grant"}')
    with pytest.raises(fl.AccessError, match=r"invalid_grant.*GOOGLE_APPLICATION_CREDENTIALS"):
        read("gs://data/set/a")


def test_a_public_bucket_needs_no_file_of_credentials(gcs, issuer, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none"))
    with pytest.raises(fl.AccessError, match="no Google credentials from"):
        read("gs://data/set/a")
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    gcs.refusal = lambda request: request["authorization"] and (400, "Unexpected")
    assert read("gs://data/set/a") == DATA and not issuer.requests


def test_googles_token_does_not_follow_a_redirect(gcs, issuer, monkeypatch):
    gcs.refusal = lambda request: None
    with serving(Web(has_tls=False)) as front:
        front.fault = lambda request: (307, {"Location": gcs.url + request.path}, b"")
        monkeypatch.setenv("GOOGLE_BASE_URL", front.url)
        assert read("gs://data/set/a") == DATA
    assert {request.headers["Authorization"] for request in front.requests} == {"Bearer first"}
    assert {request["authorization"] for request in gcs.requests} == {None}


@pytest.mark.slow
def test_azure_takes_keys_and_signatures(azure, monkeypatch, tmp_path):
    put(url := "az://data/keys/a", DATA, tmp_path)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azure)

    def with_variables(call=read, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"AZURE_STORAGE_{name}", value)
            return call(url)

    connection = f"BlobEndpoint={azure}/;SharedAccessSignature={signature('r')}"
    for variables in [
        {"ACCOUNT_NAME": ACCOUNT, "ACCOUNT_KEY": KEY},
        {"ACCOUNT": ACCOUNT, "KEY": KEY},
        {"ACCOUNT": ACCOUNT, "SAS_TOKEN": f"?{signature('r')}"},
        {"CONNECTION_STRING": connection, "ACCOUNT_KEY": "b3RoZXI="},
    ]:
        assert with_variables(**variables) == DATA
    for variables, reason in [
        ({"KEY": "b3RoZXI="}, "Authorization.*AZURE_"),
        ({"SAS_TOKEN": signature("r", "2020-01-01T00:00:00Z")}, "Authorization.*AZURE_"),
        ({"SAS_TOKEN": signature("l")}, "PermissionMismatch.*allow it"),
    ]:
        # A forbidden blob is not taken for a missing one.
        with pytest.raises(fl.AccessError, match=reason) as raised:
            with_variables(Objects([url]).version_if_any, ACCOUNT=ACCOUNT, **variables)
        assert "sig=" not in str(raised.value)
    objects, names = Objects(["az://data"]), [url, *(f"{url}{n}" for n in range(4))]
    found = with_variables(lambda _: objects.versions(names), CONNECTION_STRING=connection)
    assert [version.size for version in found] == [200, -1, -1, -1, -1]
    with pytest.raises(fl.AccessError, match=r"cannot write.*allow it"):
        objects.put(url, tmp_path / "upload")


@pytest.fixture
def blobs(monkeypatch):
    """Azurite takes no token without TLS, and has no outages. Azure's reads are like S3's."""
    with mock_store() as store, serving(Web(has_tls=False)) as store.identity:
        token = {"access_token": "of-machine", "expires_in": "3600", "expires_on": "4102444800"}
        store.identity.answer = lambda request: (200, {}, json.dumps(token).encode())
        store.objects["a"] = DATA
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", store.url)
        monkeypatch.setenv("AZURE_MSI_ENDPOINT", store.identity.url)
        yield store


def test_azure_takes_a_login_and_else_the_machines_identity(blobs, monkeypatch, tmp_path):
    token = {
        "accessToken": "of-login",
        "expiresOn": "2100-01-01 00:00:00.000000",
        "tokenType": "Bearer",
    }
    (az := tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'")
    az.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert read("az://data/a") == DATA
    (tmp_path / "azureProfile.json").write_text('{"subscriptions": [{}]}', "utf-8-sig")
    assert read("az://data/a") == DATA
    tokens = [request["authorization"] for request in blobs.requests]
    assert tokens == ["Bearer of-machine"] * 2 + ["Bearer of-login"] * 2
    az.write_text("#!/bin/sh\necho Expired >&2; exit 1")
    with pytest.raises(fl.AccessError, match=r"(?s)Expired.*az login"):
        read("az://data/a")


@pytest.mark.parametrize(
    ("refusal", "error", "reason"),
    [
        ((503, "ServerBusy"), fl.UnavailableError, "503"),
        ((409, "BlobArchived"), fl.AccessError, "rehydrate"),
    ],
)
def test_no_error_shows_azures_signature(blobs, monkeypatch, refusal, error, reason):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=secret")
    blobs.refusal = lambda request: request["method"] == "GET" and refusal
    with pytest.raises(error, match=reason) as raised:
        read("az://data/a")
    assert "secret" not in str(raised.value)


def test_azures_settings_are_checked_before_any_request(blobs, monkeypatch):
    with pytest.raises(fl.SpecError, match="az://CONTAINER/PATH"):
        read("az://data@account/a")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    with pytest.raises(fl.AccessError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        read("az://data/a")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountKey=secret")
    with pytest.raises(fl.AccessError, match="CONNECTION_STRING needs") as raised:
        read("az://data/a")
    assert "secret" not in str(raised.value) and not blobs.requests
