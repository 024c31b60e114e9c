"""hf://, against a stand-in for the Hub and its CDN."""

import hashlib
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from direct import reader_of
from feedline_server.storage.objects import Objects
from feedline_server.storage.patterns import files_named
from feedline_server.storage.storage import Storage
from feedline_server.storage.stores import web
from web_mock import Clock, mock_hub

REPO, DATA = "hf://datasets/o/n", bytes(range(200))
LARGE, SMALL = f"{REPO}/data/a.bin", f"{REPO}/data/b #1 100%.txt"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(web, "time", Clock())
    with mock_hub(monkeypatch, tmp_path) as hub:
        hub.first = hub.commit({"data/a.bin": DATA, "data/b #1 100%.txt": DATA, "c.txt": b"c"})
        yield hub


def read(url, roots=("hf://",), objects=None):
    return (objects or Objects(roots)).stream(url).read()


@pytest.mark.parametrize(
    ("spelt", "revision"),
    [
        ("", "main"),
        ("@v1.0", "v1.0"),
        ("@refs/convert/parquet", "refs/convert/parquet"),
        ("@refs%2Fconvert%2Fparquet", "refs/convert/parquet"),
        ("@refs/pr/12", "refs/pr/12"),
        ("@my%2Fbranch", "my/branch"),
    ],
)
def test_a_revision_is_pinned_with_one_request(hub, spelt, revision):
    commit, objects = hub.commit({"x/a.bin": b"new"}, revision), Objects([REPO])
    with objects.remembering():
        for rest in ("", "/", "/x/", "/x/{a,b}-*.bin"):
            assert objects.pinned(REPO + spelt + rest) == (pinned := f"{REPO}@{commit}{rest}")
            assert Objects([REPO]).pinned(pinned) == pinned
    assert len(hub.requests) == 1
    assert read(f"{REPO}{spelt}/x/a.bin") == b"new"


def test_a_push_changes_nothing_that_is_being_read(hub):
    objects = Objects([REPO])
    pinned, version = objects.pinned(LARGE), objects.version(LARGE)
    second = hub.commit({"data/a.bin": DATA[::-1]})
    assert read(pinned) == objects.fetch(LARGE, version, 0, 200) == DATA
    assert second in objects.pinned(LARGE)
    with pytest.raises(fl.DataChangedError):
        Objects([REPO]).fetch(LARGE, version, 0, 200)


def test_tags_are_digests_that_listings_and_reads_agree_on(hub):
    objects = Objects([REPO])
    assert objects.get(LARGE, 190, 300) == (
        DATA[190:],
        (200, hashlib.sha256(DATA).hexdigest(), 1, 0),
    )
    assert objects.get(SMALL, 0, 1)[1].tag == hashlib.sha1(b"blob 200\0" + DATA).hexdigest()
    assert objects.identity(LARGE)[0] == objects.identity(SMALL)[0] == ""
    for name, version in Objects([REPO]).entries(f"{REPO}/data", bool)[1].items():
        assert objects.fetch(f"{REPO}/data/{name}", version, 5, 10) == DATA[5:15]


def test_a_repository_is_listed_once_by_pages(hub):
    names = sorted(f"{a}/{b}/{c}.bin" for a in "abcde" for b in "fghij" for c in "kl")
    hub.commit(dict.fromkeys(names, b"x"))
    hub.page_size, storage, urls = 30, Storage([REPO]), [f"{REPO}/{name}" for name in names]
    assert files_named(storage, [f"{REPO}/**/*.bin"]) == urls
    assert {version.size for version in storage.at(REPO).versions(urls)} == {1}
    assert not storage.at(REPO).exists(f"{REPO}/z/a.bin")
    assert len(hub.calls("tree")) == 3
    hub.requests.clear()
    assert {version.size for version in Objects([REPO]).versions(urls)} == {1}
    assert len(hub.calls("tree")) == 8 + 3


def test_a_listing_that_breaks_off_is_not_taken_for_whole(hub):
    hub.page_size, objects = 1, Objects([REPO])
    hub.fault = lambda request: "cursor" in request.query and (502, {}, b"")
    with pytest.raises(fl.UnavailableError):
        objects.entries(REPO, bool)
    hub.fault = lambda request: None
    assert len(objects.entries(f"{REPO}/data", bool)[1]) == 2


def test_a_folder_needs_no_slash(hub):
    storage = Storage([REPO])
    for rest, is_folder in {"": 1, "/data": 1, "/dat": 0, "/c.txt": 0, "/data/a.bin": 0}.items():
        assert storage.is_folder(REPO + rest) == is_folder
    with pytest.raises(FileNotFoundError):
        read(f"{REPO}/none/a.bin")


def test_a_signed_address_serves_until_it_expires(hub):
    objects, spans = Objects([REPO]), [(at, 10) for at in range(0, 200, 10)]
    for signings in (1, 2):
        assert b"".join(objects.read(LARGE, objects.version(LARGE), spans)) == DATA
        assert len(hub.calls("resolve")) == signings
        hub.signature += 1
    hub.cdn.fault = lambda request: (403, {}, b"")
    with pytest.raises(fl.AccessError, match=r"answers 403.*firewall") as raised:
        read(LARGE, objects=objects)
    assert "Signature=" not in str(raised.value)


def test_a_file_of_another_size_than_listed_is_refused(hub):
    hub.cdn.files = dict.fromkeys(hub.cdn.files, DATA * 2)
    with pytest.raises(fl.DataError, match="lists 200 bytes"):
        read(LARGE)


def test_a_rate_limit_is_an_outage(hub):
    hub.fault = lambda r: "/resolve/" in r.path and (429, {"RateLimit": '"r";r=0;t=99'}, b"")
    with pytest.raises(fl.UnavailableError, match="99 s"):
        read(LARGE)
    assert len(hub.calls("resolve")) == 1


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, tmp_path, is_saved):
    hub.access = "private"
    if is_saved:
        (tmp_path / "token").write_text("good\n")
    else:
        monkeypatch.setenv("HF_TOKEN", "good")
    objects = Objects(["hf://", "https://"])
    for url in (LARGE, SMALL, LARGE.replace("o/n", "o/old")):
        assert read(url, objects=objects) == DATA
    assert read(f"{hub.cdn.url}/{min(hub.cdn.files)}?Signature=0", objects=objects)
    link = {"Link": f'<{hub.cdn.url}/more>; rel="next"'}
    hub.fault = lambda request: "/tree/" in request.path and (200, link, b"[]")
    with pytest.raises(fl.AccessError):
        read(LARGE)
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer good"}
    assert {request.headers["Authorization"] for request in hub.cdn.requests} == {None}


@pytest.mark.parametrize(
    ("access", "token", "url", "error", "reason"),
    [
        ("private", "", LARGE, fl.AccessError, "does not exist, or is private.*HF_TOKEN"),
        ("private", "other", LARGE, fl.AccessError, "does not exist, or is private"),
        ("gated", "", SMALL, fl.AccessError, "gated; ask for access at http.*/datasets/o/n"),
        ("gated", "other", LARGE, fl.AccessError, "gated"),
        ("public", "revoked", LARGE, fl.AccessError, "does not accept the worker's token"),
        ("public", "", "hf://datasets/o/none", fl.AccessError, "o/none does not exist"),
        ("public", "", f"{REPO}@my/branch", fl.DataError, "no revision 'my'.*%2F"),
        ("public", "", f"{REPO}@{'0' * 40}", fl.DataError, "no revision '0000"),
        ("public", "", "hf://o/n/a.csv", fl.SpecError, "OWNER/NAME"),
        ("public", "", f"{REPO}@%2e%2e/a.csv", fl.SpecError, "OWNER/NAME"),
    ],
)
def test_a_refusal_names_its_remedy(hub, monkeypatch, access, token, url, error, reason):
    hub.access = access
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(error, match=reason):
        reader_of(fl.sources.Table(url), ["hf://"])


def test_nothing_is_asked_offline_and_another_server_is_no_hub(hub, monkeypatch):
    hub.fault = lambda request: (200, {}, b"<html>")
    with pytest.raises(fl.DataError, match="HF_ENDPOINT"):
        read(LARGE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(fl.AccessError, match="HF_HUB_OFFLINE"):
        read(LARGE)
    assert len(hub.requests) == 1


def test_roots_cover_revisions_and_no_other_repository(hub):
    pinned = f"{REPO}@{hub.first}"
    for root, url in [
        (REPO, f"{REPO}2/data/a.bin"),
        (REPO, f"{REPO}/../m/data/a.bin"),
        ("hf://datasets/o", "hf://datasets/o2/n/data/a.bin"),
        (f"{REPO}/data", f"{REPO}/c.txt"),
        (f"{REPO}/data", f"{REPO}@data/c.txt"),
        (f"{REPO}/convert", f"{REPO}@refs/convert/parquet/c.txt"),
        (pinned, LARGE),
        (pinned, f"{REPO}@{'0' * 40}/c.txt"),
        ("https://", LARGE),
    ]:
        for call in (Objects([root]).version, Objects([root]).pinned):
            with pytest.raises(fl.AccessError, match="--data-root"):
                call(url)
    assert not hub.requests
    for root in ("hf://datasets", "hf://datasets/o", REPO, f"{REPO}/data/", f"{pinned}/data"):
        assert read(f"{pinned}/data/a.bin", [root]) == DATA
    with pytest.raises(FileNotFoundError):
        read(f"{REPO}/data/%2e%2e/c.txt", [f"{REPO}/data"])
    with pytest.raises(fl.SpecError, match="may move"):
        Objects([f"{REPO}@main"])


CARD = b"""---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: test, path: en/test-*}
- config_name: fr
  data_files: fr/*.parquet
---
"""


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"split": "train"}, [0, 1]), ({"split": "test"}, [2]), ({"config": "fr"}, [3])],
)
def test_a_table_has_the_configs_and_splits_of_the_card(hub, options, rows):
    files = {"README.md": CARD, ".gitattributes": b""}
    for number, name in enumerate(["en/train-0", "en/train-1", "en/test-0", "fr/all"]):
        pq.write_table(pa.table({"n": [number]}), file := io.BytesIO())
        files[f"{name}.parquet"] = file.getvalue()
    hub.commit(files)
    reader = reader_of(fl.sources.Table(REPO, **options), [REPO])
    assert list(reader.read(np.arange(reader.info.size)).columns["n"]) == rows
    assert len(hub.calls("revision")) == 1 and len(hub.calls("tree")) <= 2
