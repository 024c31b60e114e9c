"""Ops on sound and on video. Those with `fields` act by default on every field that suits them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = ["AudioCrop", "LogMel", "Resample", "SampleFrames", "SpecAugment"]

_Names = str | Sequence[str] | None
_HIGHEST_FPS = 400
_LONGEST_FFT, _MOST_BANDS, _MOST_MASKS = 1 << 15, 1024, 256


class Resample(Op):
    """Resamples audio to one rate, with soxr at its default quality.

    Examples:
        >>> ops = [fl.ops.Resample(8000)]
        >>> pipeline = fl.Pipeline(fl.sources.AudioFolder("data/sounds"), ops)

    Args:
        rate: The new number of samples a second. The field `sample_rate` then has it too.
        fields: The audio fields to resample. The default is all of them.
    """

    def __init__(self, rate: int, *, fields: _Names = None) -> None:
        super().__init__(rate=rate, fields=fields and several(fields))

    @staticmethod
    def _check(op: pb.Resample) -> None:
        check_range("rate", op.rate, 1, limits.SAMPLE_RATE)


class AudioCrop(Op):
    """Keeps a part of each sound, of a fixed duration.

    Together with `Resample`, it gives all the sounds one length, so the batch is dense. For long
    files, put it before `Resample`, so that less has to be decoded.

    Examples:
        >>> ops = [fl.ops.AudioCrop(seconds=2), fl.ops.Resample(8000)]
        >>> pipeline = fl.Pipeline(fl.sources.AudioFolder("data/sounds"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["audio"].shape
        (4, 16000)

    Args:
        seconds: The duration to keep.
        random: Whether the part is from a random place. Otherwise it is the middle.
        pad: Whether a shorter sound gets silence at its end. Otherwise it stays as it is.
        fields: The audio fields to crop. The default is all of them. They all get the same span of
            time, within the shortest.
        shortest: Accepts `fields` whose durations differ by over a tenth. Pass it if they do begin
            together. By default they are refused.
        follows: A video field. The crop then begins at the first frame that `SampleFrames` has
            kept of it, whatever `random` is. There is silence wherever the sound does not reach.
    """

    def __init__(
        self,
        seconds: float,
        random: bool = True,
        *,
        pad: bool = True,
        fields: _Names = None,
        shortest: bool = False,
        follows: str | None = None,
    ) -> None:
        names = fields and several(fields)
        more = {"fields": names, "shortest": shortest, "follows": follows}
        super().__init__(seconds=seconds, random=random, pad=pad, **more)

    @staticmethod
    def _check(op: pb.AudioCrop) -> None:
        check_range("seconds", op.seconds, 1e-6, limits.SECONDS)


class LogMel(Op):
    """Replaces audio with its log-mel spectrogram, of shape `(frames, n_mels)`.

    Frames are centred, with a periodic Hann window and mirrored ends. A sound of `n` samples gives
    `1 + n // hop_length` frames. All the sounds must have one rate, so put `Resample` first if they
    differ. The bands are librosa's, or torchaudio's with `mel_scale="htk", norm=False`.

    Examples:
        >>> ops = [fl.ops.AudioCrop(1), fl.ops.Resample(16000), fl.ops.LogMel(n_mels=64)]
        >>> pipeline = fl.Pipeline(fl.sources.AudioFolder("data/sounds"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["audio"].shape
        (4, 101, 64)

    Args:
        n_mels: The number of mel bands.
        n_fft: The length of the FFT, in samples. It must be even.
        hop_length: The number of samples from one frame to the next.
        win_length: The length of the window, in samples. The default, and the most, is `n_fft`.
        f_min: The lowest frequency, in hertz.
        f_max: The highest frequency, in hertz. The default, and the most, is half the sample rate.
        mel_scale: `"slaney"` or `"htk"`.
        norm: Whether all the bands' filters have the same area. Otherwise they have the same
            height.
        log: `"ln"`, `"log10"`, `"db"` or `"whisper"`. The last clips and scales as Whisper does,
            and leaves out the last frame.
        floor: The least power. Lower ones are raised to it before the logarithm is taken.
        fields: The audio fields to replace. The default is all of them.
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
    """Masks random runs of frames and of bands in a spectrogram. The arguments are torchaudio's.

    Examples:
        >>> ops = [fl.ops.Resample(16000), fl.ops.LogMel(), fl.ops.SpecAugment()]
        >>> pipeline = fl.Pipeline(fl.sources.AudioFolder("data/sounds"), ops)

    Args:
        n_time_masks: How many runs of frames are masked.
        time_mask_param: The most frames in one run.
        n_freq_masks: How many runs of bands are masked.
        freq_mask_param: The most bands in one run.
        p: The largest share of the frames that one run covers.
        zero_masking: Whether masks are filled with zeros. Otherwise they get the spectrogram's
            mean.
        fields: The fields to mask, which must be floats of shape `(frames, bands)`. The default is
            all that `LogMel` made, or else `audio`.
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
    """Keeps a fixed number of frames of each video: by a stride, at a rate, or spread over it.

    A clip that is too short starts at its first frame, and its last frame is repeated to fill the
    rest.

    Examples:
        >>> ops = [fl.ops.SampleFrames(8, stride=2), fl.ops.RandomResizedCrop(32)]
        >>> pipeline = fl.Pipeline(fl.sources.VideoFolder("data/clips"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["video"].shape
        (4, 8, 32, 32, 3)
        >>> three_clips_at_a_rate = fl.ops.SampleFrames(8, fps=10, clips=3)

    Args:
        count: How many frames to keep.
        stride: The step from one kept frame to the next. It counts frames and not time, even where
            the frame rate varies.
        random: Whether the frames are from a random place. Otherwise they are from the middle.
        fields: The video fields to act on. The default is all of them. They all get the same frame
            numbers, or with `fps` or `uniform` the same times, within the shortest.
        shortest: Accepts `fields` whose lengths differ by over a tenth. Pass it if they do begin
            together, at one frame rate. By default they are refused.
        fps: In place of `stride`: it keeps the frames on show at this many instants a second. A
            slower video's frames are repeated.
        uniform: In place of `stride`: it cuts the video's duration into `count` equal parts, and
            keeps a frame of each. That is a random one, or else the middle one.
        clips: For evaluation: it keeps this many clips of `count` frames, end to end. They are
            evenly spaced from the start to the end, and fixed whatever `random` is.
    """

    def __init__(
        self,
        count: int,
        stride: int = 1,
        random: bool = True,
        *,
        fields: _Names = None,
        shortest: bool = False,
        fps: float | None = None,
        uniform: bool = False,
        clips: int | None = None,
    ) -> None:
        more = {
            "fields": fields and several(fields),
            "shortest": shortest,
            "fps": fps,
            "clips": clips,
        }
        super().__init__(count=count, stride=stride, random=random, uniform=uniform, **more)

    def _written(self) -> dict[str, Any]:
        return {key: each for key, each in super()._written().items() if each or key != "uniform"}

    @staticmethod
    def _check(op: pb.SampleFrames) -> None:
        check_range("count", op.count, 1, limits.FRAMES)
        check_range("stride", op.stride, 1, limits.FRAMES)
        if op.HasField("fps"):
            check_range("fps", op.fps, 1 / limits.SECONDS, _HIGHEST_FPS)
        if op.HasField("clips"):
            check_range("clips", op.clips, 1, limits.FRAMES // op.count)
        if op.HasField("fps") + op.uniform + (op.stride != 1) > 1:
            raise SpecError("pass only one of stride, fps and uniform")
