"""One loader of speech or of video, timed whenever media.py asks. Each yields batches for ever."""

import random
from pathlib import Path

import numpy as np

from common import BATCH, SIDE, as_array, as_images
from contenders import CORES, answer, seen_as
from text_contenders import for_ever

RATE, FRAMES = 16000, 16


def speech_loader(folder):
    import feedline as fl

    steps = [fl.ops.Resample(RATE), fl.ops.LogMel()]
    pipeline = fl.Pipeline(fl.sources.AudioFolder(folder), steps)
    return fl.Loader(pipeline, BATCH, bucket_by="audio", padded=True, last_batch="drop")


def spectra(padded):
    """A frame of padding has one value in all its bands, whichever value the loader pads with."""
    return {"spectra": [each[np.ptp(each, axis=1) > 0] for each in as_array(padded)]}


@seen_as(lambda batch: spectra(batch["audio"]))
def speech(folder):
    with speech_loader(folder) as loader:
        yield from loader.stream()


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


@seen_as(spectra)
def speech_lhotse(folder, extractor):
    import lhotse
    from lhotse.dataset import OnTheFlyFeatures

    class Spectra:
        def __getitem__(self, cuts):
            return features(cuts)[0]

    paths = sorted(Path(folder).glob("*/*"))
    cuts = [lhotse.Recording.from_file(path).to_cut() for path in paths]
    cuts = [cut if cut.sampling_rate == RATE else cut.resample(RATE) for cut in cuts]
    features = OnTheFlyFeatures(getattr(lhotse, extractor)())
    batches = [lhotse.CutSet([cuts[n] for n in batch]) for batch in like_lengths(paths)]
    yield from in_processes(Spectra(), sampler=batches, batch_size=None)


@seen_as(lambda batch: {"clip": as_images(batch["video"])})
def video(folder, stride):
    import feedline as fl

    steps = [fl.ops.SampleFrames(FRAMES, int(stride)), fl.ops.RandomResizedCrop(SIDE)]
    pipeline = fl.Pipeline(fl.sources.VideoFolder(folder).repeat(100), steps)
    with fl.Loader(pipeline, BATCH, last_batch="drop") as loader:
        yield from loader.stream()


@seen_as(lambda batch: {"clip": as_images(batch)})
def video_torch(folder, stride, library):
    import torch
    from torchvision.transforms import v2

    class Clips:
        def __len__(self):
            return 100 * len(paths)

        def __getitem__(self, number):
            return crop(read(str(paths[number % len(paths)]), int(stride)))

    paths, crop = sorted(Path(folder).glob("*/*")), v2.RandomResizedCrop(SIDE)
    read = {
        "av": lambda *given: torch.from_numpy(by_av(*given)).permute(0, 3, 1, 2),
        "torchcodec": by_torchcodec,
    }[library]
    yield from in_processes(Clips(), batch_size=BATCH, shuffle=True)


def numbers_among(count, stride):
    first = random.randrange(count - (FRAMES - 1) * stride)
    return range(first, first + FRAMES * stride, stride)


def by_av(path, stride):
    """It seeks to a key frame, and converts only the frames that it keeps."""
    import av

    with av.open(path) as container:
        stream, converter = container.streams.video[0], av.video.reformatter.VideoReformatter()
        stream.thread_count, frames = 1, []
        tick = 1 / (stream.average_rate * stream.time_base)
        times = [int(number * tick) for number in numbers_among(stream.frames, stride)]
        container.seek(times[0], stream=stream)
        for frame in container.decode(stream):
            if frame.pts >= times[len(frames)]:
                frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
                if len(frames) == FRAMES:
                    return np.stack(frames)
    raise EOFError(path)


def by_torchcodec(path, stride):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
    return decoder.get_frames_at(list(numbers_among(len(decoder), stride))).data


def start(name, *arguments):
    return globals()[name], globals()[name](*arguments)


if __name__ == "__main__":
    answer(start)
