"""A web server and a Hugging Face Hub on loopback, whose habits and faults a test sets."""

import contextlib
import functools
import hashlib
import http.server
import json
import re
import ssl
import threading
import urllib.parse
from typing import NamedTuple

import trustme

authority = functools.cache(trustme.CA)


class Request(NamedTuple):
    method: str
    # As it was sent, and so still percent-encoded.
    path: str
    query: dict
    headers: object


class Web(http.server.ThreadingHTTPServer):
    """Serves `files`. `fault` gives a status, headers and a body for a request, or None.

    A status of 0 drops the connection. A Content-Length of None is left out.
    """

    request_queue_size = 1024

    def __init__(self, has_tls=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http{'s' * has_tls}://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.fault = {}, [], lambda request: None
        self.has_ranges, self.headers = True, {}
        if has_tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority().issue_cert("127.0.0.1", "localhost").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def answer(self, request):
        data = self.files.get(urllib.parse.unquote(request.path)[1:])
        return (404, {}, b"") if data is None else self.part(request, data)

    def part(self, request, data):
        headers = {"ETag": f'"{hashlib.sha224(data).hexdigest()[:32]}"'} | self.headers
        if not (self.has_ranges and "Range" in request.headers):
            return 200, headers, data
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        stated = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return 206, {"Content-Range": stated} | headers, data[first : last + 1]

    def handle_error(self, *_):
        """Clients hang up on bad certificates and long files."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        query += self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        request = Request(self.command, path, dict(urllib.parse.parse_qsl(query)), self.headers)
        self.server.requests.append(request)
        status, headers, body = self.server.fault(request) or self.server.answer(request)
        headers = {"Content-Length": len(body)} | headers
        if headers.get("Transfer-Encoding"):
            headers["Content-Length"], body = None, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        elif headers["Content-Length"] != len(body) or not status:
            self.close_connection = True
        if status:
            self.send_response(status)
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_POST = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def trust(monkeypatch, folder):
    """Makes clients accept these servers' certificates, and reach them with no proxy."""
    authority().cert_pem.write_to_path(folder / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))
    monkeypatch.setenv("no_proxy", "*")


class Hub(Web):
    """Has the repository o/n. Its large files are on `cdn`, under signatures that can expire."""

    def __init__(self, cdn):
        super().__init__(has_tls=False)
        self.cdn, self.commits, self.revisions = cdn, {}, {}
        self.page_size, self.signature = 1000, 0
        # "private" and "gated" ask for the token "good".
        self.access = "public"
        cdn.fault = lambda r: r.query.get("Signature") != str(self.signature) and (403, {}, b"")

    def commit(self, files, revision="main"):
        commit = f"{len(self.commits) + 0xABC:040x}"
        self.commits[commit], self.revisions[revision] = files, commit
        self.cdn.files |= {hashlib.sha256(data).hexdigest(): data for data in files.values()}
        return commit

    def calls(self, name):
        return [request for request in self.requests if f"/{name}/" in request.path]

    def answer(self, request):
        form = r"/(?:api/)?(resolve-cache/)?datasets/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)"
        is_cached, repository, call, revision, path = re.fullmatch(form, request.path).groups()
        revision, path = urllib.parse.unquote(revision), urllib.parse.unquote(path)
        token = request.headers["Authorization"]
        if token not in (None, "Bearer good", "Bearer other"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if repository == "o/old":
            query = urllib.parse.urlencode(request.query)
            return 307, {"Location": f"{request.path.replace('/o/old/', '/o/n/')}?{query}"}, b""
        is_stranger = token != "Bearer good"
        if repository != "o/n" or (self.access == "private" and is_stranger):
            return _error(404, "RepoNotFound") if token else (401, {}, b"")
        if (commit := self.revisions.get(revision, revision)) not in self.commits:
            return _error(404, "RevisionNotFound")
        files, is_shut = self.commits[commit], self.access == "gated" and is_stranger
        if call == "revision":
            return 200, {}, json.dumps({"id": repository, "sha": commit}).encode()
        if call == "tree":
            return self._tree(request, files, path, is_shut)
        if is_shut:
            return _error(403 if token else 401, "GatedRepo")
        if path not in files:
            return _error(404, "EntryNotFound")
        if _is_large(path):
            name = hashlib.sha256(files[path]).hexdigest()
            return 302, {"Location": f"{self.cdn.url}/{name}?Signature={self.signature}"}, b""
        if not is_cached:
            return 307, {"Location": f"/api/resolve-cache{request.path}"}, b""
        return self.part(request, files[path])

    def _tree(self, request, files, folder, is_shut):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path in sorted(path for path in files if path.startswith(prefix)):
            entries[path] = _entry(path, files[path], is_shut)
            while (path := path.rpartition("/")[0]) != folder:
                entries[path] = {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
        if not entries:
            return _error(404, "EntryNotFound")
        is_recursive = request.query.get("recursive", "").lower() == "true"
        rows = [row for p, row in entries.items() if is_recursive or "/" not in p[len(prefix) :]]
        start, headers = int(request.query.get("cursor", 0)), {}
        if (stop := start + self.page_size) < len(rows):
            query = urllib.parse.urlencode(request.query | {"cursor": stop})
            headers["Link"] = f'<{self.url}{request.path}?{query}>; rel="next"'
        return 200, headers, json.dumps(rows[start:stop]).encode()


def _is_large(path):
    return path.endswith((".parquet", ".tar", ".bin", ".jpg"))


def _entry(path, data, is_shut):
    entry = {"type": "file", "path": path, "size": len(data)}
    if _is_large(path):
        digest = "*" * 64 if is_shut else hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
        data = f"a pointer to {digest}".encode()
    return entry | {"oid": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}


def _error(status, code):
    return status, {"X-Error-Code": code}, b'{"error": "Its words."}'


@contextlib.contextmanager
def mock_hub(monkeypatch, folder):
    """The HF_ variables lead to it, with no token."""
    from huggingface_hub import constants

    trust(monkeypatch, folder)
    with serving(Web()) as cdn, serving(Hub(cdn)) as hub:
        unset = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE", "HF_HUB_OFFLINE")
        for name in (*unset, "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN_PATH", str(folder / "token"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
        yield hub


class Clock:
    """Stands for the `time` module, and moves only when it is slept on."""

    def __init__(self):
        self.now = 1000.0

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        return self.now

    time = monotonic
