"""A folder as an S3 bucket that counts, and answers after a delay.

A full server would need more CPU time for a request than a worker does for an image. This one only
lists, and sends ranges straight from the page cache. Links to one file stand for a large data set.
"""

import bisect
import contextlib
import functools
import hashlib
import json
import os
import re
import socketserver
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request

DELAY_SECONDS = 0.02
# In a folder whose name ends in this, links to one file have one ETag, as copies would.
COPIES = "-copies"
_TIME = "Last-Modified: Wed, 01 Jan 2025 00:00:00 GMT"


def _tag(path):
    is_copy = os.path.dirname(path).endswith(COPIES)
    return hashlib.md5(str(os.stat(path).st_ino if is_copy else path).encode()).hexdigest()


@functools.lru_cache(8)
def _rows(folder, prefix, changed):
    rows = {}
    for entry in os.scandir(folder):
        key = prefix + entry.name
        rows[key] = (
            f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
            if entry.is_dir()
            else f"<Contents><Key>{key}</Key><Size>{entry.stat().st_size}</Size>"
            f"<ETag>{_tag(entry.path)}</ETag><LastModified>2025-01-01T00:00:00Z</LastModified>"
            "</Contents>"
        )
    return sorted(rows), rows


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 1024

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay, self.lock, self.counts = root, DELAY_SECONDS, threading.Lock(), {}


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while head := b"".join(iter(lambda: self.rfile.readline().rstrip(b"\r\n"), b"")):
                method, target, _ = head.decode().split(" ", 2)
                self._answer(method, urllib.parse.urlsplit(target), head)

    def _answer(self, method, url, head):
        server, query = self.server, dict(urllib.parse.parse_qsl(url.query))
        if url.path == "/control":
            counts, server.counts, server.delay = server.counts, {}, float(query["delay"])
            return self._send("200 OK", json.dumps(counts).encode())
        time.sleep(server.delay)
        key = query.get("prefix") or urllib.parse.unquote(url.path)[1:].partition("/")[2]
        path = os.path.join(server.root, key)
        if method not in ("GET", "HEAD"):
            self.rfile.read(int(re.search(rb"content-length: (\d+)", head, re.IGNORECASE)[1]))
            return self._send("403 Forbidden", b"<Error><Code>AccessDenied</Code></Error>")
        if "list-type" in query:
            self._count(key, 0)
            return self._send("200 OK", self._listing(path, key, query))
        if not os.path.isfile(path):
            self._count(key, 0)
            return self._send("404 Not Found", b"")
        size = os.path.getsize(path)
        status, first, last = "200 OK", 0, size - 1
        if asked := re.search(rb"range: bytes=(\d+)-(\d*)", head, re.IGNORECASE):
            first, last = int(asked[1]), min(int(asked[2] or last), last)
            status = f"206 Partial Content\r\nContent-Range: bytes {first}-{last}/{size}"
        status += f'\r\nETag: "{_tag(path)}"\r\n{_TIME}\r\nAccept-Ranges: bytes'
        self._count(key, (count := last + 1 - first) * (method == "GET"))
        self._send(status, b"", count)
        if method == "GET" and count:
            with open(path, "rb") as file:
                self.connection.sendfile(file, first, count)
        return None

    def _listing(self, folder, prefix, query):
        names, rows = [], {}
        if os.path.isdir(folder):
            names, rows = _rows(folder, prefix, os.stat(folder).st_mtime_ns)
        first = bisect.bisect_right(names, query.get("continuation-token", ""))
        page = [rows[name] for name in names[first : first + 1000]]
        if first + 1000 < len(names):
            page.append(f"<NextContinuationToken>{names[first + 999]}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(sorted(page))}</ListBucketResult>".encode()

    def _count(self, key, size):
        with self.server.lock:
            counts = self.server.counts.setdefault(key.partition("/")[0], [0, 0])
            counts[:] = counts[0] + 1, counts[1] + size

    def _send(self, status, body, length=None):
        length = len(body) if length is None else length
        self.wfile.write(f"HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n".encode() + body)


class Store:
    def __init__(self, url):
        self.url = url

    def counts(self, delay=DELAY_SECONDS):
        """By top folder, the requests and the bytes since the last call. It also sets the delay."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/control?delay={delay}") as answer:
            return json.load(answer)


@contextlib.contextmanager
def served(root):
    """Sets the AWS_ variables to lead to it, and nowhere else."""
    command = [sys.executable, __file__, str(root)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}"
        variables = {"ENDPOINT_URL": url, "EC2_METADATA_DISABLED": "true", "REGION": "us-east-1"}
        variables |= {"ACCESS_KEY_ID": "local", "SECRET_ACCESS_KEY": "local"}
        os.environ |= {f"AWS_{name}": value for name, value in variables.items()}
        try:
            yield Store(url)
        finally:
            process.kill()  # A peer's forked workers may hold its input open.


if __name__ == "__main__":
    with _Server(sys.argv[1]) as started:
        threading.Thread(target=started.serve_forever, daemon=True).start()
        print(started.server_address[1], flush=True)
        sys.stdin.read()
