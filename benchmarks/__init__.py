"""Timings beside baselines. They are run from a checkout, and are no part of the package."""

import importlib


def run_case(case, options):
    from benchmarks.timing import hardware

    print(f"\n## {case}, on {hardware()}", flush=True)
    importlib.import_module(f"benchmarks.{case}").main(options)
