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
    """Without the pages of mapped files, which the processes share and the system can drop."""

    def own(process):
        memory = process.memory_info()
        return (memory.rss - memory.shared) >> 20

    children = driver.children(recursive=True)
    workers = [own(child) for child in children if child.name().startswith("ray::")]
    return Counter(driver=own(driver), worker=max(workers, default=0), all=sum(map(own, [driver, *children])))
