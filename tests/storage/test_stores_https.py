"""https://, against servers on loopback."""

import gzip

import numpy as np
import pytest

import feedline as fl
from direct import reader_of
from feedline.wire.urls import redacted
from feedline_server.codecs import tokenizer
from feedline_server.storage.filesystem import MISSING
from feedline_server.storage.objects import Objects
from feedline_server.storage.patterns import files_named
from feedline_server.storage.storage import Storage
from feedline_server.storage.stores import web
from web_mock import Clock, Web, serving, trust

DATA = bytes(range(200))


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(web, "time", clock := Clock())
    return clock


@pytest.fixture
def site(monkeypatch, tmp_path, clock):
    trust(monkeypatch, tmp_path)
    with serving(Web()) as site:
        site.files["set/a"], site.a = DATA, f"{site.url}/set/a"
        yield site


@pytest.fixture
def other(site):
    with serving(Web()) as other:
        other.files["set/a"] = DATA[::-1]
        yield other


def read(url, roots=("https://",)):
    objects = Objects(roots)
    return objects.read(url, objects.version(url), [(5, 10)])[0]


@pytest.mark.parametrize(
    ("has_ranges", "headers"),
    [
        (True, {}),
        (True, {"ETag": 'W/"weak"'}),
        (True, {"ETag": None}),
        (True, {"Transfer-Encoding": "chunked"}),
        (True, {"Content-Length": None}),
        (True, {"Content-Type": "text/html"}),
        (False, {}),
        (False, {"ETag": None, "Transfer-Encoding": "chunked"}),
    ],
)
def test_odd_servers_give_the_right_bytes(site, has_ranges, headers):
    site.has_ranges, site.headers = has_ranges, headers
    site.fault = lambda request: request.method == "HEAD" and (405, {}, b"")
    objects = Objects([site.url])
    assert read(site.a) == DATA[5:15] and objects.stream(site.a).read() == DATA
    assert objects.get(site.a, 190, 300)[0] == DATA[190:]
    assert objects.get(site.a, 200, 300)[0] == b""
    assert objects.identity(site.a)[0] == site.a


@pytest.mark.parametrize(
    ("has_ranges", "headers", "reason"),
    [
        (False, {"Content-Length": None}, "states no length"),
        (False, {"Content-Encoding": "gzip"}, "Content-Encoding 'gzip'"),
        (True, {"Content-Encoding": "br"}, "Content-Encoding 'br'"),
        (True, {"Content-Range": "bytes 0-0/*"}, "Content-Range"),
        (True, {"Content-Range": "bytes 0-0/200"}, "asked for bytes 5-14"),
    ],
)
def test_a_reply_that_may_be_wrong_is_refused(site, has_ranges, headers, reason):
    site.has_ranges, site.headers = has_ranges, headers
    with pytest.raises(fl.DataError, match=f"{reason}.*copy the file"):
        read(site.a)


@pytest.mark.parametrize("headers", [{}, {"Transfer-Encoding": "chunked"}])
def test_a_large_file_needs_ranges(site, monkeypatch, headers):
    monkeypatch.setattr(web, "_MOST_WHOLE_BYTES", 100)
    assert Objects([site.url]).stream(site.a).read() == DATA
    site.has_ranges, site.headers = False, headers
    with pytest.raises(fl.DataError, match="ignores ranges"):
        read(site.a)


def test_a_stored_gz_and_an_empty_file_are_read_as_they_are(site):
    site.files = {"a.gz": gzip.compress(DATA), "empty": b""}
    site.headers = {"Content-Encoding": "gzip"}
    for name, data in site.files.items():
        assert Objects([site.url]).stream(f"{site.url}/{name}").read() == data


def test_a_web_page_is_not_taken_for_the_file(site):
    site.fault = lambda request: (200, {"Content-Type": "text/html"}, b"<html>Log in</html>")
    with pytest.raises(fl.AccessError, match="web page"):
        read(site.a)
    assert Objects([site.url]).versions([site.a]) == [MISSING]
    assert read(f"{site.a}.html") == b">Log in</h"


@pytest.mark.parametrize("shown_by", ["tag", "time", "content", "size"])
def test_a_change_is_noticed(site, shown_by):
    def headers(second):
        modified = f"Wed, 01 Jan 2025 00:00:0{second} GMT" if shown_by == "time" else None
        return {} if shown_by == "tag" else {"ETag": None, "Last-Modified": modified}

    site.has_ranges, site.headers, objects = shown_by != "content", headers(0), Objects([site.url])
    version = objects.version(site.a)
    site.files["set/a"], site.headers = DATA[:3] if shown_by == "size" else DATA[::-1], headers(5)
    with pytest.raises(fl.DataChangedError):
        objects.read(site.a, version, [(5, 10)])


@pytest.mark.parametrize(
    "fault",
    [
        (503, {}, b""),
        (429, {"Retry-After": "1"}, b""),
        (0, {}, b""),
        (206, {"Content-Range": "bytes 0-0/200", "Content-Length": 1}, b""),
    ],
)
def test_a_passing_fault_is_retried_and_then_is_an_outage(site, fault):
    site.fault = lambda request: len(site.requests) < 3 and fault
    assert read(site.a) == DATA[5:15]
    site.fault = lambda request: fault
    site.requests.clear()
    with pytest.raises(fl.UnavailableError) as raised:
        read(f"{site.a}?sig=secret")
    assert len(site.requests) == 4 and "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "60"},
        {"Retry-After": "Thu, 01 Jan 1970 00:17:40 GMT"},
        {"RateLimit": '"resolvers";r=0;t=60'},
    ],
)
def test_a_server_that_asks_for_a_pause_gets_it(site, clock, headers):
    site.fault = lambda request: len(site.requests) == 1 and (429, headers, b"")
    objects = Objects([site.url])
    for _ in range(2):
        with pytest.raises(fl.UnavailableError, match="limits requests, and asks for 60 s"):
            objects.version(site.a)
    assert len(site.requests) == 1
    clock.sleep(60)
    assert objects.version(site.a).size == len(DATA)


def test_a_private_authority_must_be_named(site, monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(fl.AccessError, match=r"certificate.*SSL_CERT_FILE"):
        read(site.a)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none"))
    with pytest.raises(fl.AccessError, match="cannot read SSL_CERT_FILE"):
        read(site.a)
    assert not site.requests


def test_requests_go_through_https_proxy(site, monkeypatch):
    with serving(Web(has_tls=False)) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:secret@"))
        with pytest.raises(fl.UnavailableError, match="proxy") as raised:
            read(site.a)
    assert proxy.requests[0].headers["Proxy-Authorization"] and not site.requests
    assert "secret" not in str(raised.value)


def test_braces_expand_and_a_query_is_no_pattern(site):
    storage, query = Storage(["https://"]), "?sig=a/b*[c]{d,e}%2B"
    assert files_named(storage, [site.a + query]) == [site.a + query]
    found = files_named(storage, [f"{site.url}/{{08..10}}.tar{query}"])
    assert found == [f"{site.url}/{n:02}.tar{query}" for n in (8, 9, 10)]
    assert not site.requests
    assert read(site.a + query) == DATA[5:15]
    assert site.requests[0].query == {"sig": "a/b*[c]{d,e}+"}


def test_a_name_may_have_odd_characters(site):
    for name in ("a#1", "a b", "é", "a[1]", "100%"):
        site.files[f"set/{name}"] = name.encode() * 20
        (url,) = files_named(Storage(["https://"]), [f"{site.url}/set/{name}"])
        assert read(url) == (name.encode() * 20)[5:15]


def test_globs_folders_and_writing_are_refused(site, tmp_path):
    with pytest.raises(fl.SpecError, match=r"\*\.tar\?\.\.\. is a glob.*braces"):
        reader_of(fl.sources.WebDataset(f"{site.url}/*.tar?sig=secret"), ["https://"])
    with pytest.raises(fl.AccessError, match=r"no listing.*braces"):
        reader_of(fl.sources.ImageFolder(f"{site.url}/set"), ["https://"])
    with pytest.raises(fl.AccessError, match="only reads"):
        Objects(["https://"]).put(site.a, tmp_path)


@pytest.mark.parametrize("absent", [404, 403])
def test_sources_may_probe_for_companions(site, absent):
    site.files = {f"{n}.bin": np.arange(50, dtype=np.uint16).tobytes() for n in range(5)}
    site.files |= {"tokenizer.json": b"{}", "tokenizer_config.json": b"{}"}
    site.fault = lambda request: request.path[1:] not in site.files and (absent, {}, b"")
    assert reader_of(fl.sources.TokenFile(f"{site.url}/{{0..4}}.bin"), [site.url]).info.size == 5
    for path in (f"{site.url}/", f"{site.url}/tokenizer.json"):
        assert len(tokenizer.files_of(Storage([site.url]), path)) == 2


@pytest.mark.parametrize("status", [401, 403, 404])
def test_no_error_shows_a_signature(site, status):
    objects, url = Objects([site.url]), f"{site.a}?sig=secret"
    version = objects.version(url)
    site.fault = lambda request: (status, {}, b"")
    for call in (
        lambda: read(url),
        lambda: read(url, []),
        lambda: objects.fetch(url, version, 0, 1),
    ):
        with pytest.raises((fl.FeedlineError, FileNotFoundError), match="set/a") as raised:
            call()
        assert "secret" not in str(raised.value)


def test_redacting_keeps_the_rest_of_a_message():
    text = "cannot read https://me:pw@host/a b?x=1&y=2: see s3://b/c (and https://h/d?z)."
    assert (
        redacted(text)
        == "cannot read https://...@host/a b?...: see s3://b/c (and https://h/d?...)."
    )


@pytest.mark.parametrize(
    "path",
    [
        "/set2/a",
        "/set/../a",
        "/set/%2e%2E/a",
        "/set/..%2fa",
        "/set/%252e%252e/a",
        "/set/..\\a",
        "/set/..;/a",
        "/set%2fa",
        "//set/a",
        "/a?/set/",
        "?/set/a",
        "#/set/a",
    ],
)
def test_a_path_outside_the_roots_is_never_asked_for(site, path):
    with pytest.raises(fl.AccessError):
        read(site.url + path, [f"{site.url}/set"])
    assert not site.requests


def test_a_host_outside_the_roots_is_never_asked(site, other):
    there = other.url.removeprefix("https://")
    for root, url in [
        (site.url, f"{site.url}@{there}/set/a"),
        (site.url, f"{site.url}\\@{there}/set/a"),
        (other.url[:-1], f"{other.url}/set/a"),
        ("https://127.0.0", f"{other.url}/set/a"),
        ("https://127.0.0.1", f"{other.url}/set/a"),
        ("https://", f"https://me:secret@{there}/set/a"),
        ("s3://", f"{other.url}/set/a"),
    ]:
        with pytest.raises(fl.AccessError) as raised:
            read(url, [root])
        assert "secret" not in str(raised.value)
    assert not site.requests and not other.requests


def test_other_spellings_of_a_root_are_within_it(site):
    port = site.server_port
    assert read(f"https://LocalHost:{port}/s%65t/a", [f"https://localHOST:{port}/set/"])
    for root in (f"{site.url}/set?a=1", f"{site.url}/set/.."):
        with pytest.raises(fl.SpecError, match="data root"):
            Objects([root])


def test_a_redirect_is_followed_only_within_the_roots(site, other):
    def lead_to(target):
        site.fault = lambda r: r.path == "/set/b" and (302, {"Location": target}, b"")
        return f"{site.url}/set/b?sig=secret"

    root, elsewhere = f"{site.url}/set", f"{other.url}/set/a"
    assert read(lead_to("a"), [root]) == DATA[5:15]
    for target in (elsewhere, elsewhere.removeprefix("https:"), "../a", "%2e%2e/a"):
        with pytest.raises(fl.AccessError, match=r"redirects.*--data-root"):
            read(lead_to(target), [root])
    with pytest.raises(fl.AccessError, match="not https://"):
        read(lead_to(elsewhere.replace("https", "http")))
    with pytest.raises(fl.DataError, match="redirects over"):
        read(lead_to("b"))
    assert not other.requests and {r.path for r in site.requests} == {"/set/a", "/set/b"}
    for roots in ([root, other.url], ["https://"]):
        assert read(lead_to(elsewhere), roots) == DATA[::-1][5:15]
    assert not any(r.query or r.headers["Referer"] for r in other.requests)
