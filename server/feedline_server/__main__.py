"""The entry point of the `feedline` command."""

import importlib.util
import sys


def main() -> None:
    if importlib.util.find_spec("numba") is None or importlib.util.find_spec("click") is None:
        sys.exit('feedline: this command needs Feedline installed with its "server" extra')
    from feedline_server.cli.main import command

    command(prog_name="feedline")


if __name__ == "__main__":
    main()
