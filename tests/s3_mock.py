"""An S3 server on loopback, whose faults a test sets."""

import contextlib
import hashlib
import http.server
import re
import threading
import urllib.parse
import uuid
from xml.sax.saxutils import escape, unescape


class Store(http.server.ThreadingHTTPServer):
    """It also answers as a proxy. `refusal` gives a status and a code for a request, or None."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.requests, self.refusal = {}, [], lambda request: None
        self.may_list = self.has_listed_etags = self.has_etags = True
        self.second, self.page_size = 0, 1000
        # The parts of each unfinished upload, and by key the data and the ETag of a finished one.
        self.uploads, self._tags = {}, {}

    def tag_of(self, key, data):
        """The MD5 of an object, unless it was uploaded in parts."""
        tagged, tag = self._tags.get(key, (None, None))
        if tagged is not data:
            self._tags[key] = data, (tag := _md5(data).hexdigest())
        return tag

    def join(self, key, parts):
        data, digests = b"".join(parts), b"".join(_md5(part).digest() for part in parts)
        self._tags[key] = data, f"{_md5(digests).hexdigest()}-{len(parts)}"
        self.objects[key] = data


def _md5(data):
    return hashlib.md5(data, usedforsecurity=False)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _noted(self):
        store, url = self.server, urllib.parse.urlsplit(self.path)
        signed = re.search(r"Credential=([^/]+)/\d+/([^/]+)", self.headers["Authorization"] or "")
        key = urllib.parse.unquote(url.path)[1:].partition("/")[2]
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        request = {"method": self.command, "key": key, "signed": signed and signed.groups()}
        request["authorization"] = self.headers["Authorization"]
        request |= {"is_listing": "list-type" in query, "sent": 0}
        store.requests.append(request)
        self._request = request
        return store, key, query, request

    def do_GET(self):
        store, key, query, request = self._noted()
        absent = (404, "NoSuchKey") if store.may_list else (403, "AccessDenied")
        if "list-type" in query and store.may_list and not store.refusal(request):
            return self._answer(200, self._listing(query).encode())
        if refusal := store.refusal(request) or (key not in store.objects and absent):
            return self._refuse(*refusal)
        data = store.objects[key]
        headers = {"Last-Modified": f"Wed, 01 Jan 2025 00:00:{store.second:02} GMT"}
        headers |= {"ETag": f'"{store.tag_of(key, data)}"'} if store.has_etags else {}
        if "Range" not in self.headers:
            return self._answer(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return self._answer(206, data[first : last + 1], headers)

    do_HEAD = do_GET

    def do_PUT(self):
        store, key, query, request = self._noted()
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        upload = query.get("uploadId")
        if refusal := store.refusal(request):
            return self._refuse(*refusal)
        if upload and upload not in store.uploads:
            return self._refuse(404, "NoSuchUpload")
        if self.command == "DELETE":
            (store.uploads if upload else store.objects).pop(upload or key, None)
            return self._answer(204, b"")
        if self.command == "PUT":
            place = store.uploads[upload] if upload else store.objects
            place[int(query["partNumber"]) if upload else key] = body
            return self._answer(200, b"", {"ETag": f'"{_md5(body).hexdigest()}"'})
        if "delete" in query:
            keys = re.findall(r"<Key>([^<]*)<", body.decode())
            for each in keys:
                store.objects.pop(unescape(each), None)
            rows = "".join(f"<Deleted><Key>{each}</Key></Deleted>" for each in keys)
            return self._answer(200, f"<DeleteResult>{rows}</DeleteResult>".encode())
        if "uploads" in query:
            store.uploads[upload := uuid.uuid4().hex] = {}
            name, content = "Initiate", f"<UploadId>{upload}</UploadId>"
        else:
            parts = store.uploads.pop(upload)
            store.join(key, [parts[int(n)] for n in re.findall(rb"<PartNumber>(\d+)<", body)])
            name, content = "Complete", f'<ETag>"{store.tag_of(key, store.objects[key])}"</ETag>'
        name += "MultipartUploadResult"
        return self._answer(200, f"<{name}>{content}</{name}>".encode())

    do_POST = do_DELETE = do_PUT

    def _listing(self, query):
        store, prefix, rows = self.server, query.get("prefix", ""), {}
        for key, data in list(store.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix):
                rows[prefix + name + slash] = None if slash else data
        keys = sorted(key for key in rows if key > query.get("continuation-token", ""))
        page = [self._row(key, rows[key]) for key in keys[: store.page_size]]
        if len(keys) > len(page):
            last = escape(keys[len(page) - 1])
            page.append(f"<NextContinuationToken>{last}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(sorted(page))}</ListBucketResult>"

    def _row(self, key, data):
        store = self.server
        if data is None:
            return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
        tag = f"<ETag>&quot;{store.tag_of(key, data)}&quot;</ETag>" * store.has_listed_etags
        return (
            f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size>{tag}"
            f"<LastModified>2025-01-01T00:00:{store.second:02}.250Z</LastModified></Contents>"
        )

    def _refuse(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>Its words.</Message></Error>"
        self._answer(status, body.encode())

    def _answer(self, status, body, headers=()):
        self._request["sent"] = len(body) * (self.command != "HEAD")
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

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
