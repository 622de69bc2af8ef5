"""This module says how much memory the decoding batch may take, and recognises when memory has run out."""

import psutil
import torch

from halu.inference.cache import KeyValues

# The KV cache may take these shares of free memory. A host has other workers, and kills one that takes too much.
GPU_SHARE, HOST_SHARE = 0.6, 0.2


def cache_budget_bytes(past: KeyValues) -> float:
    """Return the memory that the decoding KV cache may take on the devices that hold `past`."""
    torch.cuda.empty_cache()
    gpus = {bank.device for bank in past.banks if bank.is_cuda}
    free_on_gpus = sum(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    return GPU_SHARE * free_on_gpus or HOST_SHARE * psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error is a failed allocation. On a CPU, torch reports one as an ordinary RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
