"""Feedline's client: describe a pipeline, then iterate over a Loader.

The names below, and the modules `torch`, `huggingface`, `jax`, `gluon`, `ray` and `v1`, are
public. The other modules are internal.
"""

from feedline import ops, sources
from feedline._version import __version__ as __version__
from feedline.admin import Admin
from feedline.batch import Batch, Origin
from feedline.errors import (
    AccessError,
    DataChangedError,
    DataError,
    FeedlineError,
    JobError,
    LimitError,
    NotFoundError,
    RefusedError,
    SampleError,
    SpecError,
    StateError,
    UnavailableError,
    WaitTimeoutError,
)
from feedline.fields import Csr, Ragged
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline
from feedline.wire.auth import Tls

__all__ = [
    "AccessError",
    "Admin",
    "Batch",
    "Csr",
    "DataChangedError",
    "DataError",
    "FeedlineError",
    "JobError",
    "LimitError",
    "Loader",
    "NotFoundError",
    "Origin",
    "Pipeline",
    "Ragged",
    "RefusedError",
    "SampleError",
    "SpecError",
    "StateError",
    "Tls",
    "UnavailableError",
    "WaitTimeoutError",
    "ops",
    "sources",
]
