"""Small mixtures with simulated people."""

from functools import cache

import numpy as np
import pandas as pd

import fastirl
from fastirl import Mixture, Tabular

MACHINE_THETA = {"replace[0]": -1.0, "replace[1]": -4.0, "wear": -0.5, "share[1]:constant": 0.6}


def make_machine_model(**options):
    """Return a replacement problem with six levels of wear, which grows at random."""
    states = np.arange(6)
    transitions = np.zeros((6, 2, 6))
    for increment, probability in enumerate([0.4, 0.6]):
        transitions[states, 0, np.minimum(states + increment, 5)] += probability
        transitions[:, 1, increment] = probability
    features = {"replace": np.tile([0.0, 1.0], (6, 1)), "wear": np.outer(states, [1.0, 0.0])}
    return Tabular(transitions, features, **{"discount": 0.9} | options)


def simulate_machines(count=300, seed=0, steps=20, theta=MACHINE_THETA):
    mixture = Mixture(make_machine_model(start=np.full(6, 1 / 6)), 2, vary="replace")
    return mixture.solve(theta).simulate(count, seed=seed, steps=steps)


@cache
def fit_machines():
    return fastirl.fit(Mixture(make_machine_model(), 2, vary="replace"), simulate_machines())


def make_shopper_table(person_count=200, seed=0):
    """Return six choices of each person, who is more often sensitive to price if young."""
    rng, row_count = np.random.default_rng(seed), person_count * 18
    people = np.arange(row_count) // 18
    age = rng.normal(size=person_count).round(1)
    is_sensitive = rng.random(person_count) < 1 / (1 + np.exp(1.5 * age - 0.5))
    table = pd.DataFrame(
        {
            "person": people,
            "case": np.arange(row_count) // 3,
            "action": np.arange(row_count) % 3,
            "price": rng.uniform(0, 2, row_count),
            "quality": rng.normal(size=row_count),
            "age": age[people],
        }
    )
    utilities = table.quality - table.price * np.where(is_sensitive, 4, 0.2)[people]
    utilities += rng.gumbel(size=row_count)
    return table.assign(chosen=(utilities == utilities.groupby(table.case).transform("max")) * 1)


def make_shopper_model(table):
    return fastirl.Logit.from_table(table, "price + quality", cluster="person")


@cache
def fit_shoppers(shares="age"):
    model = make_shopper_model(make_shopper_table())
    return fastirl.fit(Mixture(model, 2, vary="price", shares=shares), model.demonstrations)
