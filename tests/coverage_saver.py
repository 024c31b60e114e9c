"""A plug-in for `make coverage`. Tests kill their servers, which could then save nothing."""

import os
import threading
import time

import coverage


def coverage_init(registry, options):
    def keep_saving():
        while True:
            time.sleep(1)
            if measuring := coverage.Coverage.current():
                measuring.save()

    if "PYTEST_CURRENT_TEST" in os.environ:
        threading.Thread(target=keep_saving, daemon=True).start()
