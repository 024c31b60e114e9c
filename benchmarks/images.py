"""Images per second at the trainer: Feedline and its peers, taking turns in one run."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile

from common import PHOTOS, ROOT, spread, subsampled, wait_until_quiet

# The environment under .venvs/, and the function of contenders.py with its arguments.
CONTENDERS = {
    "Feedline, cold": ("test", "feedline"),
    "DALI": ("peers", "dali"),
    "Feedline, with the index": ("test", "feedline", "cpu", "cpu", "index"),
    "DALI, one more thread": ("peers", "dali", "cpu", "1"),
    "Feedline, cached": ("test", "feedline", "cpu", "cpu", "cache"),
    "Decoding alone, cold": ("test", "decode_on_cpu"),
    "Decoding alone, with the index": ("test", "decode_on_cpu", "index"),
    "torch DataLoader": ("test", "torch_loader"),
    "ImageRecordIter": ("mxnet", "image_record_iter"),
    "tf.data": ("peers", "tf_data"),
    "SPDL": ("peers", "spdl"),
}
# The type that each gives. The last is for a copy of the photographs with subsampled chroma.
WORK = {"uint8": "uint8", "float32": "float32", "4:2:0": "uint8"}
FAILED = []


def take_turns(commands, rounds, unmeasured, measured):
    """Each contender's rate in each round, and the first one's CPU seconds for a batch."""
    results = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        running = {
            n: stack.enter_context(subprocess.Popen(c, **pipes)) for n, c in commands.items()
        }
        for count in [1] + [measured] * rounds:
            for name, process in list(running.items()):
                wait_until_quiet()
                print(unmeasured, count, file=process.stdin)
                results[name].append([float(word) for word in process.stdout.readline().split()])
                if not results[name][-1]:  # The others' figures are still worth having.
                    FAILED.append(name)
                    del running[name], results[name]
    rates = {name: [rate for rate, _ in each[1:]] for name, each in results.items()}
    return rates, [seconds for _, seconds in next(iter(results.values()), [])[1:]]


def print_rates(rates, *peers, unit="Images"):
    """With ratios to the best of each peer's settings that ran, taken round by round."""
    settings = ([name for name in rates if name.startswith(peer)] for peer in peers)
    best = [max(each, key=lambda n: statistics.median(rates[n])) for each in settings if each]
    print(f"| Loader | {unit}/s |", *(f"Against {name} |" for name in best))
    print("|---" * (2 + len(best)) + "|")
    for name, own in rates.items():
        ratios = ([a / b for a, b in zip(own, rates[peer], strict=True)] for peer in best)
        print(f"| {name} | {spread(own)} |", *(f"{spread(each, '{:.2f}')} |" for each in ratios))


def exit_if_any_failed():
    if FAILED:
        sys.exit(f"These failed, and are missing above: {'; '.join(FAILED)}")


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
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--chart", help="an image file to draw the rates in")
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    flags, rates = parser.parse_args(), {}
    for work in flags.work:
        print(f"\n{work}: median (range) of {flags.rounds} rounds\n")
        with tempfile.TemporaryDirectory() as folder:
            data = subsampled(flags.data, f"{folder}/data") if work == "4:2:0" else flags.data
            script = [ROOT / "benchmarks" / "contenders.py", data, folder, WORK[work]]
            commands = {
                name: [ROOT / ".venvs" / environment / "bin" / "python", *script, *arguments]
                for name, (environment, *arguments) in CONTENDERS.items()
                if name in flags.only
            }
            if "SPDL" in commands:  # It brings no FFmpeg of its own.
                commands["SPDL"][:0] = ["env", f"LD_LIBRARY_PATH={ROOT}/.venvs/ffmpeg/lib"]
            rates[work], cpu = take_turns(commands, flags.rounds, unmeasured=16, measured=32)
        print_rates(rates[work], "DALI")
        milliseconds = spread([1000 * each for each in cpu], "{:.2f}")
        print(f"\nThe trainer's CPU time for a batch, ms: {milliseconds}", flush=True)
    if flags.chart:
        draw(rates, flags.chart)
    exit_if_any_failed()


if __name__ == "__main__":
    main()
