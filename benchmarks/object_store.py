"""Object storage against the local disk, with the storage on a core of its own.

SeaweedFS needs about as much CPU time for a request as a worker does for the image, so it would be
what is measured. This server only answers S3's HEAD and ranged GET, after a delay.
"""

import argparse
import asyncio
import contextlib
import mmap
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

DELAY_SECONDS = 0.02
SETTINGS = [("no cache", "0", None), ("cached, shuffle_block=64", "2GB", 64)]


class Answerer(asyncio.Protocol):
    def __init__(self, data):
        self._data, self._request = data, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._request += data
        if self._request.endswith(b"\r\n\r\n"):
            request, self._request = self._request, b""
            asyncio.get_running_loop().call_later(DELAY_SECONDS, self._answer, request)

    def _answer(self, request):
        head, body, size = "HTTP/1.1 200 OK", b"", len(self._data)
        if asked := re.search(rb"range: bytes=(\d+)-(\d+)", request, re.IGNORECASE):
            first, last = map(int, asked.groups())
            head = f"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes {first}-{last}/{size}"
            body = self._data[first : last + 1]
        head += f'\r\nContent-Length: {len(body) or size}\r\nETag: "1"'
        head += "\r\nLast-Modified: Wed, 01 Jan 2025 00:00:00 GMT\r\n\r\n"
        self._transport.write(head.encode() + body)


async def serve(path):
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Answerer(data), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)


@contextlib.contextmanager
def object_server(path, core):
    """Serves the file under any key, and sets the variables that lead to it."""
    command = ["taskset", "--cpu-list", str(core), sys.executable, __file__, "--serve", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{int(process.stdout.readline())}"
        os.environ.update(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b", AWS_REGION="us-east-1")
        yield


def compare(folder, rounds):
    import feedline as fl
    from common import BATCH, PHOTOS, feedline, photographs, race, training_pipeline, write_list

    listed = write_list(photographs(PHOTOS) * 20, folder)
    packing = [sys.executable, "-m", "feedline_server", "pack", listed, folder / "a"]
    subprocess.run(packing, check=True, capture_output=True)
    *own, other = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, own)
    with object_server(folder / "a.rec", other):
        for name, cache, block in SETTINGS:
            flags = ["--data-root", folder, "--data-root=s3://data", "--disk-cache-bytes", cache]
            with contextlib.ExitStack() as stack:
                _, address = stack.enter_context(feedline("serve", "--listen=127.0.0.1:0", *flags))
                loaders = []
                for place in ("s3://data", folder):
                    pipeline = training_pipeline(fl.sources.RecordIO(f"{place}/a.rec"), "uint8")
                    options = {"address": address, "shuffle_block": block, "last_batch": "drop"}
                    loaders.append(stack.enter_context(fl.Loader(pipeline, BATCH, **options)))
                race(f"S3 with 20 ms added, {name}, against disk", *loaders, BATCH, 48, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        sys.exit(asyncio.run(serve(flags.serve)))
    print("| Work | Samples/s | The peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_INDEX_DIR"] = scratch
        compare(Path(scratch), flags.rounds)
