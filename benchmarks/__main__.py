"""Each feature beside its baseline, in one run: `python -m benchmarks [CASE ...]`.

With no case named, every one runs that has its inputs and its hardware. docs/performance.md has the figures.
"""

import argparse
import importlib.util
import multiprocessing
import shutil

from benchmarks import run_case

CASES = {
    "collect": ("photos",),
    "gpu_collect": ("gpu",),
    "polygraph": ("questions", "lm_polygraph"),
    "sharing": ("photos", "passages"),
    "ssp_step": (),
    "ssp_sweep": ("passages",),
    "halp_grid": ("photos",),
    "overhead": ("questions",),
    "commands": ("captions", "run"),
    "deployed": ("photos", "run"),
    "rewrite": ("run",),
    "scale": (),
}
"""What each needs. A case is the module of its name, whose `main` takes the options."""


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--photos", help="a table of photos with their objects")
    parser.add_argument("--questions", help="questions with their answers")
    parser.add_argument("--passages", help="questions about passages")
    parser.add_argument("--captions", help="a table of captions with the photos' objects")
    parser.add_argument("--run", help="a finished run of the preset `coco`")
    parser.add_argument("--store", default="halu-store", help="holds that run, and collections that are not timed")
    parser.add_argument("--rows", type=int, help="in place of each case's own number of examples")
    parser.add_argument("--shapes", nargs="+", help="the models of gpu_collect and ssp_step")
    options = parser.parse_args()
    for case in options.cases:
        if case not in CASES:
            parser.error(f"there is no case {case}")
    for case in options.cases or CASES:
        if lacking := [need for need in CASES[case] if not _has(options, need)]:
            print(f"\n## {case}: not run, for want of {' and '.join(lacking)}", flush=True)
            continue
        # In a process of its own, so that no case finds another's model or Ray in memory.
        process = multiprocessing.get_context("spawn").Process(target=run_case, args=(case, options))
        process.start()
        process.join()
        if process.exitcode:
            parser.exit(1, f"{case} failed\n")


def _has(options, need):
    if need == "gpu":
        return bool(shutil.which("nvidia-smi"))
    return bool(getattr(options, need) if hasattr(options, need) else importlib.util.find_spec(need))


if __name__ == "__main__":
    main()
