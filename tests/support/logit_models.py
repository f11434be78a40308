"""A simulated mode choice table, and a logit likelihood that shares no code with the library."""

import numpy as np
import pandas as pd

import fastirl

MODE_FORMULA = "C(mode) + time + cost + C(mode):income"
MODE_COLUMNS = {"case": "trip", "action": "mode"}


def make_mode_table(trip_count=300, seed=0):
    """Return a long table in which some trips lack the train, with four trips for each person."""
    rng, row_count = np.random.default_rng(seed), 3 * trip_count
    trips = np.arange(trip_count).repeat(3)
    table = pd.DataFrame(
        {
            "trip": trips,
            "person": trips // 4,
            "mode": ["bus", "car", "train"] * trip_count,
            "time": rng.uniform(0, 3, row_count).round(2),
            "cost": rng.uniform(0, 2, row_count).round(2),
            "income": rng.normal(size=trip_count).round(2)[trips // 4],
        }
    )
    table = table[(table["mode"] != "train") | (trips % 5 > 0)].reset_index(drop=True)
    utilities = compute_mode_features(table) @ [0.5, -0.3, -1, -0.7, 0.8, 0.2]
    utilities = pd.Series(utilities + rng.gumbel(size=len(table)))
    return table.assign(chosen=(utilities == utilities.groupby(table.trip).transform("max")) * 1)


def compute_mode_features(table):
    car, train = table["mode"] == "car", table["mode"] == "train"
    columns = [car, train, table.time, table.cost, car * table.income, train * table.income]
    return np.array(columns, float).T


def compute_mode_probabilities(table, theta):
    odds = pd.Series(np.exp(compute_mode_features(table) @ np.asarray(theta)), table.index)
    return odds / odds.groupby(table.trip).transform("sum")


def build_mode_model(table, formula=MODE_FORMULA, **options):
    return fastirl.Logit.from_table(table, formula, **MODE_COLUMNS | options)


def fit_mode_choice(table, formula=MODE_FORMULA, **options):
    model = build_mode_model(table, formula, **options)
    return fastirl.fit(model, model.demonstrations)
