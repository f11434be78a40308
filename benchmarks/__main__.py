"""Run benchmark suites and print their results as Markdown."""

import argparse
import inspect
import os
import sys
import time
from importlib import import_module

from benchmarks import harness, suites


def limit_threads(*, use_one_core: bool) -> None:
    """Set thread limits and CPU affinity. Call this before importing a numerical library."""
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    if use_one_core and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def print_suite(name: str) -> None:
    """Print each line of the suite's tables as soon as it has been measured."""
    suite = import_module(f"{suites.__name__}.{name}")
    print(f"## {inspect.getdoc(suite)}\n", flush=True)
    start_time = time.perf_counter()
    for table in suite.run_suite():
        for line in table.iter_lines():
            print(line, flush=True)
        print()
    print(f"`python -m benchmarks {name}` took {time.perf_counter() - start_time:.0f} s.\n")


def main() -> None:
    groups = {"timing": suites.TIMING_SUITES, "statistical": suites.STATISTICAL_SUITES}
    choices = [name for group, names in groups.items() for name in (group, *names)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suite",
        nargs="*",
        choices=choices,
        metavar="SUITE",
        help="; ".join(f"{group}, or any of {', '.join(names)}" for group, names in groups.items()),
    )
    parser.add_argument("--only", metavar="REGEX", help="time only the rows whose names match")
    parser.add_argument("--skip", metavar="REGEX", help="do not time the rows whose names match")
    parser.add_argument("--all-cores", action="store_true", help="let fastirl use every core")
    options = parser.parse_args()
    limit_threads(use_one_core=not options.all_cores)
    harness.SESSION.only_pattern, harness.SESSION.skip_pattern = options.only, options.skip

    print(f"# Benchmarks\n\n{harness.describe_machine()}\n")
    for selection in options.suite or groups:
        for name in groups.get(selection, [selection]):
            with harness.report_failure(f"suite {name}"):
                print_suite(name)
    if failures := harness.SESSION.failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
