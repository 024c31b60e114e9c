"""Images per second at the trainer: Feedline and its peers, taking turns in one run."""

import argparse
import contextlib
import subprocess
import tempfile

import psutil

from common import PHOTOS, ROOT, spread

# The environment under .venvs/, and the function of contenders.py with its arguments.
CONTENDERS = {
    "Feedline": ("test", "feedline"),
    "DALI": ("peers", "dali"),
    "DALI, one more thread": ("peers", "dali", "cpu", "1"),
    "torch DataLoader": ("test", "torch_loader"),
    "ImageRecordIter": ("mxnet", "image_record_iter"),
    "tf.data": ("peers", "tf_data"),
}


def wait_until_quiet():
    """The last contender goes on prefetching for a while."""
    for _ in range(50):
        if psutil.cpu_percent(0.2) < 25:
            return


def compare(commands, rounds, unmeasured, measured):
    """Prints a table. The first command is Feedline, and ratios are taken round by round."""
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
    print("| Loader | Images/s | Feedline's lead |\n|---|---|---|")
    for name, theirs in rates.items():
        leads = [a / b for a, b in zip(rates[ours], theirs, strict=True)]
        print(f"| {name} | {spread(theirs)} | {spread(leads, '{:.2f}') if name != ours else ''} |")
    cpu = [1000 * seconds for _, seconds in results[ours][1:]]
    print(f"\nThe trainer's CPU time for a batch, ms: {spread(cpu, '{:.2f}')}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=PHOTOS, help="a folder of CLASS/*.jpg")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    flags = parser.parse_args()
    for dtype in ("uint8", "float32"):
        print(f"\n{dtype}: median (range) of {flags.rounds} rounds\n")
        with tempfile.TemporaryDirectory() as folder:
            script = [ROOT / "benchmarks" / "contenders.py", flags.data, folder, dtype]
            commands = {
                name: [ROOT / ".venvs" / environment / "bin" / "python", *script, *arguments]
                for name, (environment, *arguments) in CONTENDERS.items()
                if name in flags.only or name == "Feedline"
            }
            compare(commands, flags.rounds, unmeasured=16, measured=48)


if __name__ == "__main__":
    main()
