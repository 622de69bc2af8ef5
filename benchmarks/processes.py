"""Running a command while watching its memory."""

import contextlib
import subprocess
import sys
import time
from collections import Counter

import psutil


def watch(*arguments):
    """The seconds of `python -m ...`, its output, and peak MB: of its `driver`, its largest Ray `worker`, and `all`."""
    start, peaks = time.perf_counter(), Counter()
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, _ = process.communicate(timeout=2)
            assert process.returncode == 0
            return time.perf_counter() - start, output, dict(peaks)
        with contextlib.suppress(psutil.Error):
            peaks |= _memory(psutil.Process(process.pid))


def _memory(driver):
    """Resident memory. The sum leaves out mapped files, which the processes share."""
    sizes = {process: process.memory_info() for process in (driver, *driver.children(recursive=True))}
    worker = max((size.rss for process, size in sizes.items() if process.name().startswith("ray::")), default=0)
    private = sum(size.rss - size.shared for size in sizes.values())
    return Counter(driver=sizes[driver].rss >> 20, worker=worker >> 20, all=private >> 20)
