"""Credentials, refusals and odd stores, against a mock on loopback."""

import datetime
import json

import numpy as np
import pytest

import feedline as fl
from direct import reader_of
from feedline_server.storage.patterns import files_named
from feedline_server.storage.storage import Storage
from feedline_server.storage.stores import s3
from s3_mock import mock_store
from support import record

URL = "s3://data/a.rec"


@pytest.fixture
def store(monkeypatch):
    with mock_store(monkeypatch) as store:
        store.objects["a.rec"] = record(b"first") * 2
        yield store


@pytest.fixture
def profile(store, monkeypatch, tmp_path):
    """Writes the profile "team", in place of the keys in the variables."""
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_PROFILE", "team")
    (tmp_path / ".aws").mkdir()

    def write(key=None, more="", section="profile team"):
        keys = f"aws_access_key_id = {key}\naws_secret_access_key = local\n" if key else ""
        (tmp_path / ".aws/config").write_text(f"[{section}]\n{keys}{more}\n")

    write("from-profile")
    return write


def read(url=URL, storage=None):
    storage = storage or Storage(["s3://"])
    return storage.read(url, storage.version(url), [(0, 4)])


def signers(store):
    return {request["signed"] for request in store.requests}


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (400, "ExpiredToken", "renew"),
        (403, "InvalidObjectState", "restore"),
        (403, "RequestTimeTooSkewed", "clock"),
        (403, "AccessDenied", "allow it"),
        (400, "SomeNewCode", "AWS_"),
    ],
)
def test_a_refusal_has_the_stores_code_and_is_no_outage(store, status, code, remedy):
    store.refusal = lambda request: (status, code)
    for source in (fl.sources.RecordIO, fl.sources.ImageFolder):
        store.requests.clear()
        with pytest.raises(fl.AccessError, match=rf"a\.rec.*{code} \(Its words.*{remedy}"):
            reader_of(source(URL), ["s3://"])
        assert len(store.requests) <= 6


@pytest.mark.parametrize("refusal", [(400, "RequestTimeout"), (429, "TooMany"), (503, "SlowDown")])
def test_a_busy_store_is_an_outage(store, refusal):
    storage = Storage(["s3://"])
    version = storage.version(URL)
    store.refusal = lambda request: request["method"] == "GET" and refusal
    with pytest.raises(fl.UnavailableError):
        storage.read(URL, version, [(0, 4)])


@pytest.mark.parametrize("first", ["version", "read", "list"])
def test_expired_credentials_are_renewed(store, profile, first):
    storage = Storage(["s3://"])
    version = storage.version(URL)
    profile("renewed")
    store.refusal = lambda request: request["signed"][0] != "renewed" and (400, "ExpiredToken")
    if first == "version":
        assert storage.version(URL) == version
    elif first == "list":
        assert storage.at(URL).versions([URL]) == [version]
    found = storage.read(URL, version, [(at, 1) for at in range(20)])
    assert b"".join(found) == store.objects["a.rec"][:20]


def test_a_profile_gives_keys_region_and_endpoint_where_no_variable_does(
    store, profile, monkeypatch
):
    with mock_store() as other:
        other.objects = store.objects
        profile("from-profile", f"region = eu-west-3\nendpoint_url = {other.url}")
        monkeypatch.setenv("AWS_REGION", "us-west-2")
        read()
        assert (signers(store), signers(other)) == ({("from-profile", "us-west-2")}, set())
        for name in ("AWS_REGION", "AWS_ENDPOINT_URL"):
            monkeypatch.delenv(name)
        assert s3._settings()["endpoint"] == other.url  # Before anything is sent.
        read()
        assert signers(other) == {("from-profile", "eu-west-3")}


def test_keys_in_variables_come_first_and_the_default_profile_last(store, profile, monkeypatch):
    profile("from-default", section="default")
    monkeypatch.delenv("AWS_PROFILE")
    read()
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.setenv(f"AWS_{name}", "from-variable")
    read()
    assert [r["signed"][0] for r in store.requests] == ["from-default"] * 2 + ["from-variable"] * 2


def test_a_credential_process_that_fails_later_is_named(store, profile, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "_KEPT_FOR", datetime.timedelta(0))
    soon = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(minutes=1)
    keys = {"Version": 1, "AccessKeyId": "made", "SecretAccessKey": "local"}
    (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": soon.isoformat()}))
    profile(more=f"credential_process = cat {tmp_path}/keys")
    read(storage=(storage := Storage(["s3://"])))
    assert signers(store) == {("made", "us-east-1")}
    (tmp_path / "keys").unlink()
    with pytest.raises(fl.AccessError, match=r"profile 'team'.*No such file"):
        read(storage=storage)


def test_a_profile_with_no_credentials_is_an_error_before_any_request(store, profile):
    sso = {"start_url": store.url, "region": "us-east-1", "account_id": 1, "role_name": "r"}
    for more, section, reason in [
        ("", "profile other", "could not be found"),
        ("", "profile team", "AWS_ACCESS_KEY_ID"),
        ("\n".join(f"sso_{k} = {v}" for k, v in sso.items()), "profile team", "SSO.*sso login"),
    ]:
        profile(None, more, section)
        with pytest.raises(fl.AccessError, match=f"profile 'team'.*{reason}"):
            read()
    assert not store.requests


def test_a_public_bucket_needs_no_credentials(store, profile, monkeypatch):
    profile()
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    read()
    assert signers(store) == {None}


def test_requests_go_through_aws_proxy_url(store, monkeypatch):
    with mock_store() as proxy:
        proxy.objects = store.objects
        monkeypatch.setenv("AWS_PROXY_URL", proxy.url)
        read()
    assert proxy.requests and not store.requests


@pytest.mark.parametrize(("name", "value"), [("ALLOW_HTTP", "false"), ("TIMEOUT", "soon")])
def test_a_variable_that_forbids_the_request_is_no_outage(store, monkeypatch, name, value):
    monkeypatch.setenv(f"AWS_{name}", value)
    with pytest.raises(fl.AccessError, match="AWS_"):
        read()
    assert not store.requests


def test_named_files_need_no_right_to_list(store):
    store.may_list = False
    store.objects |= {f"set/{n}.bin": np.arange(50, dtype=np.uint16).tobytes() for n in (0, 1)}
    store.objects |= {"set/a.lst": b"0\t1\ta.jpg\n", "set/a.jpg": b"picture"}
    for name, size in (("0.bin", 1), ("{0,1}.bin", 2)):
        tokens = fl.sources.TokenFile(f"s3://data/set/{name}")
        assert reader_of(tokens, ["s3://"]).info.size == size
    images = reader_of(fl.sources.ImageList("s3://data/set/a.lst"), ["s3://"])
    assert list(images.read(np.arange(1)).columns["image"]) == [b"picture"]
    with pytest.raises(fl.AccessError, match="AccessDenied"):
        files_named(Storage(["s3://"]), ["s3://data/set/*.bin"])


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("a[1].tar", ["a[1].tar"]),
        ("b[1].tar", ["b1.tar"]),
        ("run [v2]/*.tar", ["run [v2]/0.tar", "run [v2]/{x} 100%.tar"]),
        ("run [v2]/{x} 100%.tar", ["run [v2]/{x} 100%.tar"]),
    ],
)
def test_a_key_that_exists_as_it_is_spelt_is_no_pattern(store, pattern, keys):
    names = ["a[1].tar", "a1.tar", "b1.tar", "run [v2]/0.tar", "run [v2]/{x} 100%.tar"]
    store.objects = {name: name.encode() for name in names}
    found = files_named(Storage(["s3://"]), [f"s3://data/{pattern}"])
    assert found == [f"s3://data/{key}" for key in keys]
    assert [read(url) for url in found] == [[key[:4].encode()] for key in keys]


@pytest.mark.parametrize(("listed", "given"), [(False, True), (True, False), (False, False)])
def test_a_store_may_leave_out_etags(store, listed, given):
    store.has_listed_etags, store.has_etags = listed, given
    store.objects = {"set/a/0.jpg": b"old"}
    reader = reader_of(fl.sources.ImageFolder("s3://data/set"), ["s3://"])
    assert list(reader.read(np.arange(1)).columns["image"]) == [b"old"]
    store.objects, store.second = {"set/a/0.jpg": b"newer" if listed else b"new"}, 9
    with pytest.raises(fl.DataChangedError):
        reader.read(np.arange(1))


@pytest.mark.parametrize("size", [0, 5, 11 << 20])
def test_an_object_is_written_read_and_deleted(store, tmp_path, size):
    (file := tmp_path / "piece").write_bytes(data := np.random.default_rng(0).bytes(size))
    objects, url = Storage(["s3://"]).at(URL), "s3://data/pieces/a & b"
    objects.put(url, file)
    assert objects.stream(url).read() == data
    assert objects.identity(url)[0] == ""
    objects.delete(url)
    assert not objects.exists(url) and not store.uploads


def test_a_listing_has_every_page(store):
    store.objects = {f"set/{n:04}{'/a' * (n % 2)}": b"x" for n in range(2100)}
    folders, files = Storage(["s3://"]).at(URL).entries("s3://data/set", bool)
    assert (len(folders), len(files), len(store.requests)) == (1050, 1050, 3)
