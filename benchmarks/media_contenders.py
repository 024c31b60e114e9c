"""One loader of speech or of video, timed when media.py or spans.py asks. None ends."""

import functools
import json
import math
import random
from pathlib import Path

import numpy as np

from common import BATCH, SIDE, as_array, as_images
from contenders import CORES, answer, seen_as
from interfaces import batches_of
from text_contenders import for_ever

RATE, FRAMES = 16000, 16


def speech_pipeline(folder):
    import feedline as fl

    return fl.Pipeline(fl.sources.AudioFolder(folder), [fl.ops.Resample(RATE), fl.ops.LogMel()])


def spectra(padded):
    """A frame of padding has one value in all its bands, whichever value the loader pads with."""
    return {"spectra": [each[np.ptp(each, axis=1) > 0] for each in as_array(padded)]}


@seen_as(lambda batch: spectra(batch["audio"]))
def speech(folder):
    return batches_of(speech_pipeline(folder), BATCH, bucket_by="audio", padded=True)


def in_processes(dataset, **options):
    import torch

    return for_ever(
        torch.utils.data.DataLoader(dataset, num_workers=CORES, persistent_workers=True, **options)
    )


def like_lengths(paths):
    """Batches of like length, in a shuffled order."""
    import soundfile

    order = sorted(range(len(paths)), key=lambda n: soundfile.info(paths[n]).duration)
    batches = [order[first : first + BATCH] for first in range(0, len(order) - BATCH + 1, BATCH)]
    return random.sample(batches, len(batches))


@seen_as(spectra)
def speech_torch(folder):
    """torchaudio's MelSpectrogram is these same calls. soxr is faster than its resampler."""
    import librosa
    import soundfile
    import soxr
    import torch

    class Spectra:
        def __getitem__(self, number):
            samples, rate = soundfile.read(paths[number], dtype="float32")
            samples = samples if rate == RATE else soxr.resample(samples, rate, RATE)
            spectrum = torch.stft(
                torch.from_numpy(samples), 400, 160, window=window, return_complex=True
            )
            powers = spectrum.real.square() + spectrum.imag.square()
            return (powers.T @ bands).clamp_(min=1e-10).log_()

    paths, window = sorted(Path(folder).glob("*/*")), torch.hann_window(400)
    bands = torch.from_numpy(librosa.filters.mel(sr=RATE, n_fft=400, n_mels=80).T.copy())
    yield from in_processes(
        Spectra(),
        batch_sampler=like_lengths(paths),
        collate_fn=lambda spectra: torch.nn.utils.rnn.pad_sequence(spectra, batch_first=True),
    )


def by_lhotse(batches, extractor):
    import lhotse
    from lhotse.dataset import OnTheFlyFeatures

    class Spectra:
        def __getitem__(self, number):
            return features(cuts[number])[0]

    features, cuts = OnTheFlyFeatures(getattr(lhotse, extractor)()), [*map(lhotse.CutSet, batches)]
    return in_processes(Spectra(), sampler=range(len(cuts)), batch_size=None)


@seen_as(spectra)
def speech_lhotse(folder, extractor):
    import lhotse

    paths = sorted(Path(folder).glob("*/*"))
    cuts = [lhotse.Recording.from_file(path).to_cut() for path in paths]
    cuts = [cut if cut.sampling_rate == RATE else cut.resample(RATE) for cut in cuts]
    yield from by_lhotse([[cuts[n] for n in batch] for batch in like_lengths(paths)], extractor)


def rows_of(manifest):
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def spans_of(manifest, kind, steps):
    import feedline as fl

    source = fl.sources.Table(manifest).spans(kind, "offset", duration="duration")
    return batches_of(fl.Pipeline(source, steps), BATCH, padded=True)


@seen_as(lambda batch: {"spectra": batch["audio"]})
def sound_spans(manifest):
    import feedline as fl

    # It has as many frames as Lhotse's spectra do.
    yield from spans_of(manifest, "audio", [fl.ops.LogMel(log="whisper")])


@seen_as(lambda batch: {"spectra": batch})
def sound_spans_lhotse(manifest, extractor):
    import lhotse

    whole = lhotse.Recording.from_file(manifest.removesuffix(".json"))
    cuts = [
        lhotse.MonoCut(str(number), row["offset"], row["duration"], 0, recording=whole)
        for number, row in enumerate(rows_of(manifest))
    ]
    yield from by_lhotse([cuts[n : n + BATCH] for n in range(0, len(cuts), BATCH)], extractor)


@seen_as(lambda batch: {"clip": as_images(batch["video"])})
def video(folder, stride):
    import feedline as fl

    steps = [fl.ops.SampleFrames(FRAMES, int(stride)), fl.ops.RandomResizedCrop(SIDE)]
    pipeline = fl.Pipeline(fl.sources.VideoFolder(folder).repeat(100), steps)
    return batches_of(pipeline, BATCH)


@seen_as(lambda batch: {"clip": as_images(batch["video"])})
def video_spans(manifest, stride):
    import feedline as fl

    steps = [fl.ops.SampleFrames(FRAMES, int(stride)), fl.ops.RandomResizedCrop(SIDE)]
    yield from spans_of(manifest, "video", steps)


def cropped_clips(count, read):
    from torchvision.transforms import v2

    class Clips:
        def __len__(self):
            return count

        def __getitem__(self, number):
            return crop(read(number))

    crop = v2.RandomResizedCrop(SIDE)
    return in_processes(Clips(), batch_size=BATCH, shuffle=True)


@seen_as(lambda batch: {"clip": as_images(batch)})
def video_torch(folder, stride, library):
    def read(number):
        return LIBRARIES[library](str(paths[number % len(paths)])).clip(int(stride))

    paths = sorted(Path(folder).glob("*/*"))
    yield from cropped_clips(100 * len(paths), read)


@seen_as(lambda batch: {"clip": as_images(batch)})
def video_spans_torch(manifest, stride, library, how):
    def read(number):
        row = rows[number]
        return opened(manifest.removesuffix(".json")).clip(
            int(stride), row["offset"], row["duration"]
        )

    rows, opened = rows_of(manifest), functools.lru_cache(how == "kept open")(LIBRARIES[library])
    yield from cropped_clips(len(rows), read)


class Video:
    def clip(self, stride, start=0, duration=None):
        count = round(duration * self.rate) if duration else self.count
        first = math.ceil(start * self.rate) + random.randrange(count - (FRAMES - 1) * stride)
        return self.frames(range(first, first + FRAMES * stride, stride))


class ByAv(Video):
    """It seeks to a key frame, and converts only the frames that it keeps."""

    def __init__(self, path):
        import av

        self._container, self._converter = av.open(path), av.video.reformatter.VideoReformatter()
        self._stream = stream = self._container.streams.video[0]
        stream.thread_count, self.count, self.rate = 1, stream.frames, stream.average_rate

    def __del__(self):
        self._container.close()

    def frames(self, numbers):
        import torch

        stream, frames = self._stream, []
        times = [int(number / (self.rate * stream.time_base)) for number in numbers]
        self._container.seek(times[0], stream=stream)
        for frame in self._container.decode(stream):
            if frame.pts >= times[len(frames)]:
                rgb = self._converter.reformat(frame, format="rgb24", threads=1)
                frames.append(rgb.to_ndarray())
                if len(frames) == FRAMES:
                    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        raise EOFError


class ByTorchcodec(Video):
    def __init__(self, path):
        from torchcodec.decoders import VideoDecoder

        self._decoder = decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
        self.count, self.rate = len(decoder), decoder.metadata.average_fps

    def frames(self, numbers):
        return self._decoder.get_frames_at(list(numbers)).data


LIBRARIES = {"av": ByAv, "torchcodec": ByTorchcodec}


def start(name, *arguments):
    return globals()[name], globals()[name](*arguments)


if __name__ == "__main__":
    answer(start)
