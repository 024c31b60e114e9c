"""Every error that Feedline raises."""

import importlib
from typing import Any

DATA_REMEDY = 'Repair or remove it, or pass on_error="skip"'
PIPELINE_REMEDY = "The pipeline does not suit this sample, so change the pipeline"


class FeedlineError(Exception):
    """The base of all Feedline's errors."""


class SpecError(FeedlineError, ValueError):
    """A pipeline, argument or setting is wrong, or is past a stated limit."""


class StateError(FeedlineError, ValueError):
    """A checkpoint or stored state is from other data, from a later version, or damaged."""


class DataError(FeedlineError):
    """A data set cannot be read as its source describes it."""


class DataChangedError(DataError):
    """The data set is no longer the one that the job started with."""


class SampleError(DataError):
    """One sample cannot be made. `sample` names its file or record.

    `sample_id` is -1 for one that was met as the source was scanned, before samples had their ids.
    """

    def __init__(
        self,
        sample: str,
        reason: str,
        sample_id: int,
        remedy: str = DATA_REMEDY,
    ) -> None:
        super().__init__(sample, reason, sample_id, remedy)
        self.sample = sample
        self.reason = reason
        self.sample_id = sample_id
        self._remedy = remedy

    def __str__(self) -> str:
        number = f" (sample {self.sample_id})" if self.sample_id >= 0 else ""
        return f"{printable(self.sample)}{number}: {self.reason}. {self._remedy}"


class AccessError(FeedlineError):
    """A credential is missing or wrong, or a path lies outside the workers' data roots."""


class JobError(FeedlineError):
    """This rank differs from the others in its arguments or place, or a restart has replaced it."""


class RefusedError(FeedlineError):
    """An admin call could not be made, and changed nothing."""


class NotFoundError(FeedlineError, LookupError):
    """No job or worker has that name."""


class LimitError(FeedlineError):
    """The service already has as many jobs, streams or workers as it takes."""


class UnavailableError(FeedlineError):
    """A fault that may pass. Loaders retry it until their timeout."""


class WaitTimeoutError(FeedlineError, TimeoutError):
    """A call waited for its whole timeout. The message says for what."""


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def printable(text: str) -> str:
    """Escapes what a terminal would act on, such as control codes in a file's name."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def needed(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional library, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SpecError(
            f'{purpose} needs {module} ({error}); install Feedline with its "{extra}" extra'
        ) from None
