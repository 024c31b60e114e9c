"""Images per second at the trainer: Feedline and its peers, taking turns in one run."""

import argparse
import statistics
import tempfile

from common import EXACT, PHOTOS, sized, spread, subsampled
from turns import Contender, Setting, exit_if_any_failed, print_rates, take_turns

# Functions of contenders.py.
CONTENDERS = {
    "Feedline, cold": Contender("feedline"),
    "DALI": Contender("dali", environment="peers"),
    "Feedline, with the index": Contender("feedline", ("cpu", "cpu", "index"), tolerance=EXACT),
    "DALI, one more thread": Contender("dali", ("cpu", 1), "peers"),
    "Feedline, cached": Contender("feedline", ("cpu", "cpu", "cache"), tolerance=EXACT),
    "Decoding alone, cold": Contender("decode_on_cpu"),
    "Decoding alone, with the index": Contender("decode_on_cpu", ("index",)),
    "torch DataLoader": Contender("torch_loader"),
    "ImageRecordIter": Contender("image_record_iter", environment="mxnet"),
    "tf.data": Contender("tf_data", environment="peers"),
    "SPDL": Contender("spdl", environment="peers", needs_ffmpeg=True),
}
# The type that each gives. The last is for a copy of the photographs with subsampled chroma.
WORK = {"uint8": "uint8", "float32": "float32", "4:2:0": "uint8"}


def draw(rates_by_type, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(rates_by_type), figsize=(11, 3.8), sharex=True, sharey=True, layout="tight"
    )
    first = next(iter(rates_by_type.values()))
    names = sorted(first, key=lambda name: statistics.median(first[name]))
    colours = [{"Feed": "#1565c0", "Deco": "#cfe0f5"}.get(name[:4], "#9e9e9e") for name in names]
    for panel, (dtype, rates) in zip(panels, rates_by_type.items(), strict=True):
        middles = [statistics.median(rates[name]) for name in names]
        ranges = [
            [abs(f(rates[n]) - m) for n, m in zip(names, middles, strict=True)] for f in (min, max)
        ]
        panel.bar_label(
            panel.barh(names, middles, xerr=ranges, color=colours), fmt="{:,.0f}", padding=3
        )
        panel.set(title=dtype, xlabel="images per second: median and range")
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=PHOTOS, help="a folder of CLASS/*.jpg")
    parser.add_argument("--rounds", type=int, default=sized(7, 1))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--chart", help="an image file to draw the rates in")
    parser.add_argument("--work", nargs="+", choices=WORK, default=sized(WORK, ["float32"]))
    flags, rates = parser.parse_args(), {}
    # The others' work is compared with the first one's, so that one always runs.
    names = {next(iter(CONTENDERS)), *flags.only}
    chosen = {name: each for name, each in CONTENDERS.items() if name in names}
    for work in flags.work:
        print(f"\n{work}: median (range) of {flags.rounds} rounds\n")
        with tempfile.TemporaryDirectory() as folder:
            data = subsampled(flags.data, f"{folder}/data") if work == "4:2:0" else flags.data
            setting = Setting("contenders", (data, folder, WORK[work]))
            rates[work], cpu = take_turns(setting, chosen, flags.rounds)
        print_rates(rates[work], "DALI")
        milliseconds = spread([1000 * each for each in cpu], "{:.2f}")
        print(f"\nThe trainer's CPU time for a batch, ms: {milliseconds}", flush=True)
    if flags.chart:
        draw(rates, flags.chart)
    exit_if_any_failed()


if __name__ == "__main__":
    main()
