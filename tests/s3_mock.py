"""An S3 server on loopback, whose faults a test sets."""

import contextlib
import http.server
import re
import threading
import urllib.parse
import zlib
from xml.sax.saxutils import escape


class Store(http.server.ThreadingHTTPServer):
    """It also answers as a proxy. `refusal` gives a status and a code for a request, or None."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.requests, self.refusal = {}, [], lambda request: None
        self.may_list = self.has_listed_etags = self.has_etags = True
        self.second = 0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        store, url = self.server, urllib.parse.urlsplit(self.path)
        signed = re.search(r"Credential=([^/]+)/\d+/([^/]+)", self.headers["Authorization"] or "")
        key = urllib.parse.unquote(url.path)[1:].partition("/")[2]
        query = dict(urllib.parse.parse_qsl(url.query))
        request = {"method": self.command, "key": key, "signed": signed and signed.groups()}
        store.requests.append(request)
        absent = (404, "NoSuchKey") if store.may_list else (403, "AccessDenied")
        if "list-type" in query and store.may_list and not store.refusal(request):
            return self._answer(200, self._listing(query.get("prefix", "")).encode())
        if refusal := store.refusal(request) or (key not in store.objects and absent):
            body = f"<Error><Code>{refusal[1]}</Code><Message>Its words.</Message></Error>"
            return self._answer(refusal[0], body.encode())
        data = store.objects[key]
        headers = {"Last-Modified": f"Wed, 01 Jan 2025 00:00:{store.second:02} GMT"}
        headers |= {"ETag": f'"{zlib.crc32(data)}"'} if store.has_etags else {}
        if "Range" not in self.headers:
            return self._answer(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return self._answer(206, data[first : last + 1], headers)

    do_HEAD = do_GET

    def _listing(self, prefix):
        store, rows = self.server, set()
        for key, data in store.objects.items():
            name, slash, _ = key.removeprefix(prefix).partition("/")
            tag = f"<ETag>&quot;{zlib.crc32(data)}&quot;</ETag>" * store.has_listed_etags
            if key.startswith(prefix):
                rows.add(
                    f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
                    if slash
                    else f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>{tag}"
                    f"<LastModified>2025-01-01T00:00:{store.second:02}.250Z</LastModified>"
                    "</Contents>"
                )
        return f"<ListBucketResult>{''.join(sorted(rows))}</ListBucketResult>"

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_store(monkeypatch=None):
    """With `monkeypatch`, the AWS_ variables lead to it and nowhere else."""
    with Store() as store:
        threading.Thread(target=store.serve_forever, args=(0.01,)).start()
        variables = {"ENDPOINT_URL": store.url, "EC2_METADATA_DISABLED": "true"}
        variables |= {"ACCESS_KEY_ID": "local", "SECRET_ACCESS_KEY": "local"}
        for name, value in variables.items() if monkeypatch else ():
            monkeypatch.setenv(f"AWS_{name}", value)
        try:
            yield store
        finally:
            store.shutdown()
