"""Time xlogit on a long table, in its own environment, and print JSON."""

import json
import sys
from dataclasses import asdict

import pandas as pd
from xlogit import MultinomialLogit

from benchmarks.harness import time_call

table, attributes = pd.read_csv(sys.argv[1]), sys.argv[2:]


def fit_logit() -> list[list[float]]:
    model = MultinomialLogit()
    columns = table[attributes], table["choice"], attributes, table["alt"], table["chid"]
    model.fit(*columns, robust=True, verbose=0)
    return [model.coeff_.tolist(), model.stderr.tolist()]


print(json.dumps(asdict(time_call(fit_logit))))
