"""This module measures the free host memory, which all the workers on a node share."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def free_share_after(nbytes: int) -> float:
    """Return the share of memory that would stay free if `nbytes` more were taken. A container's limit counts."""
    memory = psutil.virtual_memory()
    share = (memory.available - nbytes) / memory.total
    # Outside a container the files are missing, and without a limit `memory.max` holds "max".
    with suppress(OSError, ValueError):
        limit, used = (int((CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
        counts = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        page_cache = sum(int(counts.get(name, 0)) for name in ("active_file", "inactive_file"))
        share = min(share, (limit - used + page_cache - nbytes) / limit)
    return share
