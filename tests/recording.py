"""Records what a release delivers and stores, for tests/released/test_released.py to compare.

    PYTHONPATH=RELEASE/client:RELEASE/server python tests/recording.py tests/released/COMMIT

It needs libjpeg-turbo's cjpeg and etcd on the PATH, and the outside data sets.
"""

import contextlib
import hashlib
import itertools
import json
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import feedline as fl
from feedline_server.coordinator import etcd
from programs import etcd_server
from support import (
    Servers,
    coco_file,
    command,
    encode,
    forever,
    picture,
    record,
    shared,
    summary,
    tar_file,
    text_file,
    write_files,
)

ops, sources = fl.ops, fl.sources
TRAINING = [ops.RandomResizedCrop(24), ops.RandomFlip()]
IMAGE_OPS = {
    "whole": [],
    "training": TRAINING,
    "bicubic": [ops.RandomResizedCrop((20, 90), interpolation="bicubic")],
    "validation": [ops.Resize(36), ops.CenterCrop(32), ops.Normalize((0.4, 0.5, 0.6), 0.25)],
    "ragged": [ops.Resize(20, 25), ops.Pad(multiple=8, fill=9), ops.RandomFlip()],
    "crop": [ops.Crop(17, 9, 31, 30), ops.Normalize(0.5, 0.3, "float16", "HWC")],
    "random-crop": [ops.RandomCrop(30, 4, True, (1, 2, 3)), ops.RandomZoomOut(), ops.Resize(16)],
    "jitter": [*TRAINING, ops.ColorJitter(0.4, 0.4, 0.4, 0.2), ops.RandomGrayscale(0.3)],
    "blur": [*TRAINING, ops.RandomApply([ops.GaussianBlur((7, 3))], 0.7)],
    "erasing": [*TRAINING, ops.Normalize(0.5, 0.5), ops.RandomErasing(0.8)],
    "views": [ops.RandomFlip(), ops.Views({"a": TRAINING, "b": [ops.CenterCrop(9)]})],
    "map": [*TRAINING, ops.Map("users_code:invert"), ops.CenterCrop(11)],
}
DETECTION = [ops.RandomZoomOut(), ops.RandomIoUCrop(), ops.RandomFlip(), ops.Resize((30, 30))]
CJPEG = [
    *(f"-sample {each}" for each in ("1x1", "2x1", "2x2", "1x2", "4x1", "4x2", "3x1", "1x4")),
    *(f"-sample {each}" for each in ("2x2,1x2,1x2", "1x2,1x2,1x2", "2x2,2x1,1x1", "1x1,2x2,2x2")),
    *("-grayscale", "-grayscale -sample 2x2", "-rgb", "-rgb -sample 2x2", "-quality 3"),
    *("-optimize -restart 3B", "-restart 1 -sample 2x1", "-arithmetic", "-progressive"),
    *("-progressive -sample 1x1", "-progressive -grayscale", "-scans {scans}"),
]


def digest(batches):
    return hashlib.sha256(repr(list(map(summary, batches))).encode()).hexdigest()[:24]


def two_epochs(loader):
    return digest([*loader, *loader])


def open_loader(pipeline, address, batch_size=2, **options):
    return fl.Loader(pipeline, batch_size, address=address, seed=7, **options)


def outside_pipelines():
    rec = shared("recordio")
    return {
        "photos": fl.Pipeline(sources.ImageFolder(shared("photos")), [ops.RandomResizedCrop(224)]),
        "coco": fl.Pipeline(
            sources.Coco(shared("coco/instances.json"), shared("coco/images")), DETECTION
        ),
        "recordio": fl.Pipeline(sources.RecordIO(rec / "classification.rec"), TRAINING),
        "magic": fl.Pipeline(sources.RecordIO(rec / "magic.rec"), TRAINING),
        "detection": fl.Pipeline(sources.RecordIO(rec / "detection.rec", None, True), DETECTION),
        "text": fl.Pipeline(sources.TextLines(shared("text/wikitext2_valid.txt"))),
        "libsvm": fl.Pipeline(sources.LibSVM(shared("libsvm/heart_scale"))),
    }


def _grainy(number, width=75, height=53):
    noise = np.random.default_rng(number).normal(0, 12, (height, width, 3))
    return (picture(number, width, height) + noise).clip(0, 255).astype(np.uint8)


def _every_kind_of_image(scratch):
    (scans := scratch / "scans").write_text("0;1;2;")
    files = {}
    for number, flags in enumerate(CJPEG):
        words, ppm = flags.format(scans=scans).split(), encode(_grainy(number), "PPM")
        files[f"jpeg/{number:02}.jpg"] = subprocess.check_output(["cjpeg", *words], input=ppm)
    for orientation in range(2, 9):
        (exif := Image.Exif())[0x0112] = orientation
        files[f"turned/{orientation}.jpg"] = encode(_grainy(orientation), exif=exif)
    files["turned/8.png"] = encode(picture(8), "PNG", exif=exif)
    files["other/narrow.jpg"] = encode(_grainy(0, 3, 40))
    files["other/cmyk.jpg"] = encode(Image.fromarray(picture(0)).convert("CMYK"))
    files["other/deep.png"] = encode(picture(1)[..., 0].astype(np.uint16) * 200, "PNG")
    for form in ("webp", "gif", "bmp", "tiff"):
        files[f"other/a.{form}"] = encode(picture(2, 24, 18), form)
    return files


def _write_pipelines(data, scratch):
    import pyarrow
    import pyarrow.parquet

    folder = sources.ImageFolder(write_files(data / "folder", _every_kind_of_image(scratch)))
    small = [encode(picture(n, 40 + n, 30)) for n in range(5)]
    files = {f"images/{n}.jpg": each for n, each in enumerate(small)}
    files |= {
        f"masks/{n}.png": encode(picture(n, 40 + n, 30)[..., 0] // 64, "PNG") for n in range(5)
    }
    files["a.lst"] = "".join(f"{n}\t{n % 2}\timages/{n}.jpg\n" for n in range(5)).encode()
    files["a.rec"] = b"".join(record(each, [n, 1.5]) for n, each in enumerate(small))
    files["a.svm"] = "".join(f"{n % 2} {n + 1}:0.5 9:{n}\n" for n in range(5)).encode()
    write_files(data, files)
    members = [[(f"{n}.jpg", each), (f"{n}.cls", b"%d" % n)] for n, each in enumerate(small)]
    tar_file(data / "a.tar", dict(itertools.chain(*members)))
    table = {"image": [{"bytes": each, "path": ""} for each in small], "x": [[1.5] * 2] * 5}
    pyarrow.parquet.write_table(pyarrow.table(table), data / "a.parquet")
    boxes = [[(5, 5, 20, 15), (22, 3, 9, 9)][: n % 3] for n in range(5)]
    return {name: fl.Pipeline(folder, each) for name, each in IMAGE_OPS.items()} | {
        "list": fl.Pipeline(sources.ImageList(data / "a.lst"), TRAINING),
        "recordio": fl.Pipeline(sources.RecordIO(data / "a.rec"), TRAINING),
        "coco": fl.Pipeline(coco_file(data / "coco", boxes), DETECTION),
        "masks": fl.Pipeline(sources.ImageMasks(data / "images", data / "masks"), TRAINING),
        "text": fl.Pipeline(text_file(data / "a.txt", [3, 9, 1, 4, 7]), [ops.Truncate(5)]),
        "libsvm": fl.Pipeline(sources.LibSVM(data / "a.svm")),
        "webdataset": fl.Pipeline(sources.WebDataset(data / "a.tar"), TRAINING),
        "parquet": fl.Pipeline(sources.Parquet(data / "a.parquet"), TRAINING),
        "dataset": fl.Pipeline(sources.Dataset("users_code:pictures", size=5), TRAINING),
    }


def pickled_pipeline():
    """Its paths need not exist."""
    views = ops.Views({"a": [ops.RandomApply(TRAINING)], "b": IMAGE_OPS["validation"]})
    source = sources.WebDataset("/data/{0..1}.tar", ["image", "json"])
    return fl.Pipeline(source, [ops.Map("users_code:same", ["json"]), views])


def _record_batches(root, pipelines, address):
    for name, pipeline in pipelines.items():
        pipeline.save(path := root / f"{name}.yaml")
        path.write_text(path.read_text().replace(f"{root}/", ""))
        with open_loader(pipeline, address) as loader:
            entry = {"batches": two_epochs(loader)}
            next(iter(loader))
            entry["checkpoint"] = loader.state_dict()
        with open_loader(pipeline, address, 3) as loader:
            loader.load_state_dict(entry["checkpoint"])
            yield name, entry | {"resumed": two_epochs(loader)}


def _leave_a_job(servers, state, pipeline):
    """Kills a coordinator whose job has a move and a pin. Gives what it said of the job."""
    server = servers.serve("--state", state, "--workers=2", "--allow-module=users_code")
    options = {"world_size": 2, "job": "j", "num_shards": 4, "max_batch_size": 4, "timeout": 20}
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(fl.Admin(server.address))
        for rank in range(2):
            next(
                forever(
                    stack.enter_context(open_loader(pipeline, server.address, rank=rank, **options))
                )
            )
        admin.reassign("j", 1, rank=0)
        admin.reassign("j", 2, worker=admin.workers()[0]["name"])
        said = stored_part(admin.assignment("j"))
        server.kill()
    return said


def stored_part(assignment):
    shards = [[each["samples"], each["rank"], each["pinned"]] for each in assignment["shards"]]
    return json.loads(json.dumps({"shards": shards, "moves": assignment["moves"]}))


def main(root, scratch):
    os.environ |= {"FEEDLINE_INDEX_DIR": f"{scratch}/indexes", "FEEDLINE_HOST": "host"}
    pipelines = _write_pipelines(root / "data", scratch)
    with contextlib.closing(Servers("/")) as servers, etcd_server(scratch) as (_, etcd_address):
        address = servers.serve("--device=cpu", "--allow-module=users_code").address
        recorded = {"pipelines": dict(_record_batches(root, pipelines, address)), "outside": {}}
        for name, pipeline in outside_pipelines().items():
            with open_loader(pipeline, address, 32) as loader:
                recorded["outside"][name] = two_epochs(loader)
        # The state holds the pipeline, and this one has no path in it.
        recorded["sqlite"] = _leave_a_job(servers, scratch / "state", pipelines["dataset"])
        with contextlib.closing(sqlite3.connect(scratch / "state/coordinator.sqlite")) as database:
            database.execute("VACUUM INTO ?", [str(root / "coordinator.sqlite")])
        url = f"etcd://{etcd_address}/recorded"
        recorded["etcd"] = _leave_a_job(servers, url, pipelines["dataset"])
        cluster = etcd.Etcd(url, etcd.Access())
        everything = {"success": [etcd.get(cluster.prefix, cluster.prefix + "~")]}
        pairs = etcd.found(cluster.call("kv/txn", everything), 0)
        recorded["etcd keys"] = {key.removeprefix(cluster.prefix): v.hex() for key, v in pairs}
    command("index", root / "data" / "folder").check_returncode()
    shutil.copy(next(scratch.glob("indexes/seeks/*/000000.index")), root)
    (root / "pipeline.pickle").write_bytes(pickle.dumps(pickled_pipeline()))
    (root / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
