"""A tabular spec with one action's attribute scaled, for elasticities."""

import re
from dataclasses import replace

import numpy as np

from fastirl.models.tabular.results.modification import apply_changes
from fastirl.models.tabular.spec import TabularSpec
from fastirl.utils.exceptions import InputError, UnusedAttributeError
from fastirl.utils.labels import Labels


def scale_attribute(spec: TabularSpec, attribute: str, action: int, factor: float) -> TabularSpec:
    """Multiply the feature `attribute`, and its interactions, by `factor` for one action."""
    factors = np.where(np.arange(len(spec.space.actions)) == action, factor, 1.0)
    indices = find_linear_features(spec.names, attribute)
    tables = {spec.names[index]: spec.export_feature(index) * factors for index in indices}
    features = {name: table if len(table) > 1 else table[0] for name, table in tables.items()}
    # An arrival feature is scaled after its expectation over the next state.
    arrivals = {j: values for j, values in spec.arrival_features.items() if j not in indices}
    return apply_changes(replace(spec, arrival_features=arrivals), {"features": features})


def find_linear_features(names: tuple[str, ...], attribute: str) -> list[int]:
    """Return the features that are `attribute` or its product with other factors."""
    pattern, indices = re.compile(rf"(?<![\w.]){re.escape(attribute)}(?!\w)"), []
    for index, name in enumerate(names):
        if name == attribute or attribute in name.split(":"):
            indices.append(index)
        elif "(" in name and pattern.search(name):
            raise InputError(
                f"The feature {name!r} is not proportional to {attribute!r}. Use `counterfactual` "
                "with the changed features."
            )
    if not indices:
        hint = Labels(names).format_suggestion(attribute) or " See the model's `names`."
        raise UnusedAttributeError(
            f"{attribute!r} is not a feature, or a factor of one.{hint}", attribute
        )
    return indices
