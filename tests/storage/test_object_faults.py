"""What an S3 server may answer, from a mock on loopback that has the one object `a.rec`."""

import contextlib
import gc
import http.server
import ssl
import threading
import time

import numpy as np
import psutil
import pytest
import trustme

import feedline as fl
from direct import reader_of
from feedline_server.storage.storage import Storage
from feedline_server.system.activity import Activity
from support import record, wait_until

DATA = record(b"first") * 2
LISTING = "<ListBucketResult><Contents><Key>{}</Key><Size>1</Size>{}</Contents></ListBucketResult>"
MODIFIED = "<LastModified>2025-01-01T00:00:00.000Z</LastModified>"
# By bucket.
REFUSALS = {
    "moved": (301, "<Error><Code>PermanentRedirect</Code></Error>"),
    "far": (400, "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region>"),
    "icons": (200, LISTING.format("set/Icon&#13;", MODIFIED)),
}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        bucket = self.path.split("/")[1].partition("?")[0]
        status, body = REFUSALS.get(bucket, (200, DATA))
        body, headers = body if body is DATA else body.encode(), {"ETag": '"1"'}
        if body is DATA and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, DATA[first : last + 1]
            headers["Content-Range"] = f"bytes {first}-{last}/{len(DATA)}"
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        for place in range(len(body) * (self.command == "GET")):
            time.sleep({"slow": 35 / len(DATA), "silent": 5}.get(bucket, 0))
            self.wfile.write(body[place : place + 1])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    # With the default of 5, a burst of requests leaves connections half open for many seconds.
    request_queue_size = 1024


@pytest.fixture
def mock(monkeypatch):
    """Starts it, with a certificate from the authority if it is given one."""
    with contextlib.ExitStack() as stack:

        def start(authority=None):
            server = stack.enter_context(Server(("127.0.0.1", 0), Handler))
            server.handle_error = lambda *_: None
            if authority:
                tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                authority.issue_cert("127.0.0.1").configure_cert(tls)
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            endpoint = f"http{'s' * bool(authority)}://127.0.0.1:{server.server_port}"
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
                monkeypatch.setenv(f"AWS_{name}", "local")

        yield start


def records(bucket):
    reader = reader_of(fl.sources.RecordIO(f"s3://{bucket}/a.rec"), ["s3://"])
    return list(reader.read(np.arange(reader.info.size)).columns["image"])


@pytest.mark.parametrize(("bucket", "remedy"), [("moved", "AWS_REGION"), ("far", "to eu-west-1")])
def test_another_region_is_named_and_not_retried(mock, bucket, remedy):
    mock()
    for source in (fl.sources.RecordIO, fl.sources.ImageFolder):
        with pytest.raises(fl.AccessError, match=f"another region.*{remedy}"):
            reader_of(source(f"s3://{bucket}/a.rec"), ["s3://"])


def test_a_key_with_a_carriage_return_is_named(mock):
    mock()
    with pytest.raises(fl.DataError, match=r"set/Icon\\r.*rename or delete"):
        reader_of(fl.sources.ImageFolder("s3://icons/set"), ["s3://"])


def test_a_private_authority_comes_from_aws_ca_bundle(mock, monkeypatch, tmp_path):
    mock(authority := trustme.CA())
    with pytest.raises(fl.AccessError, match=r"UnknownIssuer.*AWS_CA_BUNDLE"):
        records("data")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle := tmp_path / "ca.pem"))
    with pytest.raises(fl.AccessError, match=r"AWS_CA_BUNDLE=.*No such file"):
        records("data")
    bundle.write_text("no certificate")
    with pytest.raises(fl.AccessError, match="PEM"):
        records("data")
    authority.cert_pem.write_to_path(bundle)
    assert records("data") == [b"first"] * 2


@pytest.mark.slow
def test_an_object_that_takes_longer_than_the_librarys_timeout_arrives(mock):
    mock()
    storage, url = Storage(["s3://"]), "s3://slow/a.rec"
    assert storage.read(url, storage.version(url), [(0, len(DATA))]) == [DATA]


def test_a_server_that_falls_silent_is_an_outage(mock, monkeypatch):
    mock()
    monkeypatch.setenv("AWS_READ_TIMEOUT", "100ms")
    storage, url = Storage(["s3://"]), "s3://silent/a.rec"
    with pytest.raises(fl.UnavailableError):
        storage.read(url, storage.version(url), [(0, len(DATA))])


@pytest.mark.slow
def test_a_sources_connections_and_cache_take_few_descriptors_and_give_them_back(mock):
    def descriptors():
        gc.collect()  # As a worker does when a job has gone.
        return psutil.Process().num_fds()

    mock()
    shared, url = Storage(["s3://"], 1 << 30), "s3://data/a.rec"
    version = shared.version(url)
    before, storage = descriptors(), shared.for_source(Activity())
    spans = [(start, length) for start in range(30) for length in range(1, 9)]
    assert storage.read(url, version, spans) == [DATA[a : a + n] for a, n in spans]
    # Each connection has both ends here. The rest is for the cache.
    assert wait_until(lambda: descriptors() <= before + 2 * 64 + 64)
    del storage
    wait_until(lambda: descriptors() <= before)
