import itertools
import json
import os
import signal
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import EVEN, PHASE, ROOT, evenly, pipeline, points, report
from feedline.jax import DataLoader

jax.config.update("jax_cpu_collectives_implementation", "gloo")
rank, RANKS = int(sys.argv[4]), 1 if PHASE == "alone" else 2
jax.distributed.initialize(sys.argv[3], RANKS, rank, coordinator_bind_address=sys.argv[3])
MESH = Mesh(np.array(jax.devices()).reshape(RANKS, 2), ("hosts", "own"))
ROWS = NamedSharding(MESH, PartitionSpec(("hosts", "own"), None))


def whole(array):
    return multihost_utils.process_allgather(array, tiled=True).tolist()


@jax.jit
def improved(weights, batch):
    def loss(weights):
        return (((batch["x"] @ weights - batch["label"]) ** 2) * batch["valid"]).sum()

    return weights - 0.01 * jax.grad(loss)(weights)


def train(name, dies_at=None, resumes=False):
    loader, weights, first = DataLoader(points(), 8, out_sharding=ROWS), np.zeros(2, "f"), 0
    if resumes:
        state, weights, first = json.loads((ROOT / f"saved.{rank}.json").read_text())
        loader.load_state_dict(state)
    for step, batch in zip(range(first, 12), loader.stream(), strict=False):
        weights = improved(np.asarray(weights, "f"), batch).tolist()
        if step == dies_at:
            report(rank, saved=[loader.state_dict(), weights, step + 1])
            multihost_utils.sync_global_devices("saved")
            os.kill(os.getpid(), signal.SIGKILL)
    report(rank, **{name: weights})


def parity():
    """JAX has no loader, so its users slice arrays."""
    lines = [*map(json.loads, (ROOT / "rows.jsonl").read_text().splitlines())]
    arrays = {name: np.array([each[name] for each in lines], "f") for name in ("x", "label")}
    ours, theirs, size, state = np.zeros(2, "f"), np.zeros(2, "f"), 8 * RANKS, None
    for start in 2 * [*range(0, EVEN, size)]:
        batch = {name: each[start : start + size] for name, each in arrays.items()}
        theirs = improved(theirs, batch | {"valid": np.ones(size)})
        with DataLoader(evenly(), 8, out_sharding=ROWS, shuffle=False) as loader:
            if state:
                loader.load_state_dict(state)
            ours = np.array(improved(ours, next(iter(loader))).tolist(), "f")
            state = loader.state_dict()
    return [ours.tolist(), theirs.tolist()]


def valid_ids(batches):
    return [n for batch in batches for n in batch["ids"][batch["valid"]].tolist()]


if PHASE != "second":
    report(rank, **{f"parity_{PHASE}": parity()})
if PHASE == "alone":
    loader = DataLoader(points(), 5, fields=["ids", "valid"])
    loader.load_state_dict(json.loads((ROOT / "resized.0.json").read_text()))
    report(rank, after=valid_ids(loader))
elif PHASE == "first":
    loader = DataLoader(points(), 8, fields=["ids", "valid"])
    report(rank, before=valid_ids(itertools.islice(loader, 2)), resized=loader.state_dict())
    fields = ["ids", "valid", "tokens"]
    own = DataLoader(points(), 8, fields=fields[:2])
    report(rank, own=valid_ids(own))
    # In the second, each process holds every row.
    for name, sharding in [("rows", ROWS), ("shared", NamedSharding(MESH, PartitionSpec("own")))]:
        options = {"fields": fields, "pad_to": {"tokens": 9}, "out_sharding": sharding}
        batches = list(DataLoader(pipeline("tokens"), 8, **options))
        report(rank, **{name: [{field: whole(b[field]) for field in b} for b in batches]})
    train("unbroken")
    train("killed", dies_at=6)
else:
    train("resumed", resumes=True)
