import json
import os
import signal
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import PHASE, ROOT, pipeline, points, report
from feedline.jax import DataLoader

jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    sys.argv[3], 2, rank := int(sys.argv[4]), coordinator_bind_address=sys.argv[3]
)
MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "own"))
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


if PHASE == "first":
    fields = ["ids", "valid", "tokens"]
    own = DataLoader(points(), 8, fields=fields[:2])
    report(rank, own=[n for b in own for n in b["ids"][b["valid"]].tolist()])
    # In the second, each process holds every row.
    for name, sharding in [("rows", ROWS), ("shared", NamedSharding(MESH, PartitionSpec("own")))]:
        options = {"fields": fields, "pad_to": {"tokens": 9}, "out_sharding": sharding}
        batches = list(DataLoader(pipeline("tokens"), 8, **options))
        report(rank, **{name: [{field: whole(b[field]) for field in b} for b in batches]})
    train("unbroken")
    train("killed", dies_at=6)
else:
    train("resumed", resumes=True)
