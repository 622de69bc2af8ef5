import time

import torch


def now():
    """The time, once the GPU has done what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work, *arguments):
    """The seconds that the call takes, and on a GPU its peak memory in GB."""
    on_gpu, start = torch.cuda.is_available(), now()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    work(*arguments)
    return now() - start, torch.cuda.max_memory_allocated() / 1e9 if on_gpu else float("nan")


def hardware():
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
