"""Ops on sound and on video. Those with `fields` act by default on every field that suits them."""

from __future__ import annotations

from collections.abc import Sequence

from feedline._builder import several
from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = ["AudioCrop", "LogMel", "Resample", "SampleFrames", "SpecAugment"]

_Names = str | Sequence[str] | None
_LONGEST_FFT, _MOST_BANDS, _MOST_MASKS = 1 << 15, 1024, 256


class Resample(Op):
    """Brings audio to `rate` samples a second, with soxr at its default quality."""

    def __init__(self, rate: int, *, fields: _Names = None) -> None:
        super().__init__(rate=rate, fields=fields and several(fields))

    @staticmethod
    def _check(op: pb.Resample) -> None:
        check_range("rate", op.rate, 1, limits.SAMPLE_RATE)


class AudioCrop(Op):
    """Keeps `seconds` of audio, from a random place or else from the middle.

    A shorter sound gets silence at its end, or with `pad=False` stays as it is. All the
    `fields` get the same span, within the shortest of them. If their durations differ by over a
    tenth, that needs `shortest=True`.
    """

    def __init__(
        self,
        seconds: float,
        random: bool = True,
        *,
        pad: bool = True,
        fields: _Names = None,
        shortest: bool = False,
    ) -> None:
        names = fields and several(fields)
        super().__init__(seconds=seconds, random=random, pad=pad, fields=names, shortest=shortest)

    @staticmethod
    def _check(op: pb.AudioCrop) -> None:
        check_range("seconds", op.seconds, 1e-6, limits.SECONDS)


class LogMel(Op):
    """Makes audio into `(frames, n_mels)`: the logarithm of the power in each mel band.

    The bands are librosa's, or with `mel_scale="htk", norm=False` torchaudio's. `log` is "ln",
    "log10", "db" or "whisper". No power counts as less than `floor`.
    """

    def __init__(
        self,
        n_mels: int = 80,
        n_fft: int = 400,
        hop_length: int = 160,
        *,
        win_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        mel_scale: str = "slaney",
        norm: bool = True,
        log: str = "ln",
        floor: float = 1e-10,
        fields: _Names = None,
    ) -> None:
        frames = {"n_fft": n_fft, "hop_length": hop_length, "win_length": win_length}
        bands = {"f_min": f_min, "f_max": f_max, "mel_scale": mel_scale, "norm": norm}
        names = fields and several(fields)
        super().__init__(n_mels=n_mels, **frames, **bands, log=log, floor=floor, fields=names)

    @staticmethod
    def _check(op: pb.LogMel) -> None:
        check_range("n_mels", op.n_mels, 1, _MOST_BANDS)
        check_range("n_fft", op.n_fft, 4, _LONGEST_FFT)
        if op.n_fft % 2:
            raise SpecError(f"n_fft must be even; for a window of {op.n_fft}, pass win_length")
        check_range("hop_length", op.hop_length, 1, 1 << 20)
        if op.HasField("win_length"):
            check_range("win_length", op.win_length, 2, op.n_fft)
        check_range("f_min", op.f_min, 0, limits.SAMPLE_RATE / 2)
        if op.HasField("f_max"):
            check_range("f_max", op.f_max, op.f_min + 1, limits.SAMPLE_RATE / 2)
        check_choice("mel_scale", op.mel_scale, "slaney", "htk")
        check_choice("log", op.log, "ln", "log10", "db", "whisper")
        check_range("floor", op.floor, 1e-30, 1e30)


class SpecAugment(Op):
    """Masks runs of frames and of bands, with the sample's mean or with zeros.

    The arguments are torchaudio's. A run of frames covers at most the share `p` of them.
    """

    def __init__(
        self,
        n_time_masks: int = 2,
        time_mask_param: int = 100,
        n_freq_masks: int = 2,
        freq_mask_param: int = 27,
        *,
        p: float = 0.2,
        zero_masking: bool = False,
        fields: _Names = None,
    ) -> None:
        super().__init__(
            n_time_masks=n_time_masks,
            time_mask_param=time_mask_param,
            n_freq_masks=n_freq_masks,
            freq_mask_param=freq_mask_param,
            p=p,
            zero_masking=zero_masking,
            fields=fields and several(fields),
        )

    @staticmethod
    def _check(op: pb.SpecAugment) -> None:
        for axis in ("time", "freq"):
            check_range(f"n_{axis}_masks", getattr(op, f"n_{axis}_masks"), 0, _MOST_MASKS)
            check_range(f"{axis}_mask_param", getattr(op, f"{axis}_mask_param"), 0, 1 << 30)
        check_range("p", op.p, 0, 1)


class SampleFrames(Op):
    """Keeps `count` frames of a video, `stride` apart, from a random place or else the middle.

    A clip that is too short starts at its first frame, and its last frame fills the rest.
    All the `fields` get the same frames, within the shortest of them. If their lengths differ by
    over a tenth, that needs `shortest=True`.
    """

    def __init__(
        self,
        count: int,
        stride: int = 1,
        random: bool = True,
        *,
        fields: _Names = None,
        shortest: bool = False,
    ) -> None:
        names = fields and several(fields)
        super().__init__(count=count, stride=stride, random=random, fields=names, shortest=shortest)

    @staticmethod
    def _check(op: pb.SampleFrames) -> None:
        check_range("count", op.count, 1, limits.FRAMES)
        check_range("stride", op.stride, 1, limits.FRAMES)
