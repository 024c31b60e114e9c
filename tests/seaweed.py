"""A real S3 server on loopback, behind a relay that can add delay or cut it off."""

import contextlib
import json
import shutil
import subprocess
import time
from pathlib import Path

from relay import Relay
from support import free_ports

WEED = shutil.which("weed") or shutil.which(Path(__file__).parents[1] / ".venvs/seaweedfs/bin/weed")


@contextlib.contextmanager
def s3_server(folder):
    """Gives a client of the bucket "data", the relay, and the variables that lead to it."""
    from obstore.store import S3Store

    keys = {"accessKey": "tester", "secretKey": "a-local-secret"}
    identity = {"name": "t", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(8), strict=True))
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    flags += [
        "-s3",
        f"-s3.config={folder}/s3.json",
        f"-dir={folder}",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=64",
    ]
    relay = Relay(ports["s3.port"])
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}",
        "AWS_ACCESS_KEY_ID": keys["accessKey"],
        "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
        "AWS_REGION": "us-east-1",
    }
    client = S3Store(
        "data",
        endpoint=f"http://127.0.0.1:{ports['s3.port']}",
        access_key_id=keys["accessKey"],
        secret_access_key=keys["secretKey"],
        client_options={"allow_http": True},
        retry_config={"max_retries": 5},
    )
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen([WEED, "server", *flags], stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            for _ in range(900):
                assert process.poll() is None, (folder / "log").read_text()[-2000:]
                with contextlib.suppress(Exception):  # An admin's first write makes the bucket.
                    client.put("ready", b"1")
                    break
                time.sleep(0.1)
            yield client, relay, variables
        finally:
            process.kill()
