"""Fit a saved problem with one contender, in that contender's environment, and print JSON."""

import argparse
import json
import pkgutil
from pathlib import Path

import numpy as np

from benchmarks.harness import time_call
from benchmarks.problem import BenchmarkProblem

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("contender", help="module:function, such as fastirl:prepare_minmax")
parser.add_argument("problem", type=Path, help="an .npz file")
parser.add_argument("--once", action="store_true", help="do not repeat the fit")
options = parser.parse_args()

prepare_fitter = pkgutil.resolve_name(f"{__package__}.{options.contender}")
fitter = prepare_fitter(BenchmarkProblem.load(options.problem))
timing = time_call(fitter, once=options.once)
print(
    json.dumps(
        [timing.first_seconds, timing.median_seconds, np.asarray(timing.result, float).tolist()]
    )
)
