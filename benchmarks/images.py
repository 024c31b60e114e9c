"""Images per second at the trainer: Feedline and its peers, taking turns in one run."""

import argparse
import contextlib
import statistics
import subprocess
import tempfile

from common import PHOTOS, ROOT, spread, wait_until_quiet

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


def compare(commands, rounds, unmeasured, measured):
    """Prints a table, and gives the rates. Ratios are taken round by round."""
    results = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        running = {
            n: stack.enter_context(subprocess.Popen(c, **pipes)) for n, c in commands.items()
        }
        for count in [1] + [measured] * rounds:
            for name, process in running.items():
                wait_until_quiet()
                print(unmeasured, count, file=process.stdin)
                results[name].append([float(word) for word in process.stdout.readline().split()])
    rates = {name: [rate for rate, _ in each[1:]] for name, each in results.items()}
    ours = next(iter(rates))
    dali = max(
        (n for n in rates if n.startswith("DALI")),
        key=lambda n: statistics.median(rates[n]),
        default=ours,
    )
    print(f"| Loader | Images/s | Against {dali} |\n|---|---|---|")
    for name, theirs in rates.items():
        ratios = [a / b for a, b in zip(theirs, rates[dali], strict=True)]
        print(f"| {name} | {spread(theirs)} | {spread(ratios, '{:.2f}')} |")
    cpu = [1000 * seconds for _, seconds in results[ours][1:]]
    print(f"\nThe trainer's CPU time for a batch, ms: {spread(cpu, '{:.2f}')}", flush=True)
    return rates


def draw(rates_by_type, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, 2, figsize=(9, 3.8), sharex=True, sharey=True, layout="tight"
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
    flags, rates = parser.parse_args(), {}
    for dtype in ("uint8", "float32"):
        print(f"\n{dtype}: median (range) of {flags.rounds} rounds\n")
        with tempfile.TemporaryDirectory() as folder:
            script = [ROOT / "benchmarks" / "contenders.py", flags.data, folder, dtype]
            commands = {
                name: [ROOT / ".venvs" / environment / "bin" / "python", *script, *arguments]
                for name, (environment, *arguments) in CONTENDERS.items()
                if name in flags.only
            }
            if "SPDL" in commands:  # It brings no FFmpeg of its own.
                commands["SPDL"][:0] = ["env", f"LD_LIBRARY_PATH={ROOT}/.venvs/ffmpeg/lib"]
            rates[dtype] = compare(commands, flags.rounds, unmeasured=16, measured=32)
    if flags.chart:
        draw(rates, flags.chart)


if __name__ == "__main__":
    main()
