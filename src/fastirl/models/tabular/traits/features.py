"""The features that depend on traits, kept for each value in the states that it needs.

A trait that is only ever a factor of a product, as in `action * ability`, is *separable*: features
are evaluated with it at 1, and then multiplied. So a loaded model takes any value of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from fastirl.data.covariates import Covariates
from fastirl.models.tabular.traits.source import FeatureBlock, TraitSource, format_traits
from fastirl.utils.arrays import Floats, Ints
from fastirl.utils.exceptions import InputError
from fastirl.utils.typing import Label

type BlockKey = tuple[Label, ...]


@dataclass(frozen=True, eq=False)
class TraitFeatures:
    """The k features that depend on traits. Models that share them share the computed blocks."""

    trait_names: tuple[str, ...]
    indices: Ints
    """(k,): among all features."""
    powers: dict[str, Ints]
    """For each separable trait, its exponent in each feature, (k,)."""
    source: TraitSource | None
    """None in a loaded model, which has only the blocks that were saved."""
    uses_next_state: bool
    blocks: dict[BlockKey, FeatureBlock] = field(default_factory=dict)
    factors: Floats | None = None
    """(A, k): multipliers of the features, for elasticities."""

    @classmethod
    def from_source(cls, source: TraitSource, names: Sequence[str]) -> TraitFeatures:
        """Return the trait features of an evaluated `source`, among all the features `names`."""
        indices = np.array([names.index(str(name)) for name in source.names])
        return cls(source.trait_names, indices, source.powers, source, source.rows.uses_next_state)

    def list_keys(self, traits: Covariates) -> list[BlockKey]:
        """Return the key in `blocks` of each row of `traits`."""
        columns = (
            [1] * len(traits[name]) if name in self.powers else traits[name].tolist()
            for name in self.trait_names
        )
        return list(zip(*columns, strict=True))

    def get_values(self, traits: Covariates, state_lists: Sequence[Ints]) -> Floats:
        """Return the features, (m, T or 1, A, k), in the states of each row of `traits`."""
        keys = self.list_keys(traits)
        parts = [*map(self._look_up_block, keys, state_lists, strict=True)]
        if missing := [index for index, part in enumerate(parts) if part is None]:
            self._extend_blocks(traits, keys, state_lists, missing)
            parts = [*map(self._look_up_block, keys, state_lists, strict=True)]
        values = np.concatenate([part for part in parts if part is not None])
        for name, powers in self.powers.items():
            if traits[name].dtype == object:
                raise InputError(
                    f"The trait {name!r} is {traits[name][0]!r}, but the model multiplies by it. "
                    "Give numbers, or build the model with these demonstrations as `traits`."
                )
            factors = traits[name].astype(float)[:, None] ** powers
            values *= factors.repeat([*map(len, state_lists)], axis=0)[:, None, None]
        return values if self.factors is None else values * self.factors

    def _look_up_block(self, key: BlockKey, states: Ints) -> Floats | None:
        return self.blocks[key].select_states(states) if key in self.blocks else None

    def _extend_blocks(
        self, traits: Covariates, keys: list[BlockKey], state_lists: Sequence[Ints], rows: list[int]
    ) -> None:
        """Add the states of `rows`. Blocks only grow, so a saved fit covers its own episodes."""
        if self.source is None:
            values = format_traits({name: traits[name][rows[0]] for name in self.trait_names})
            raise InputError(
                "A loaded model has features only for the fitted people's traits and states, and "
                f"these need others, with {values}. Build the model with its constructor, and "
                "pass it as `model` to `predict` or `counterfactual`."
            )
        needed: dict[BlockKey, list[Ints]] = {}
        for row in rows:
            known = self.blocks.get(keys[row])
            needed.setdefault(keys[row], [known.states] if known else []).append(state_lists[row])
        examples = list({keys[row]: row for row in rows}.values())
        subset = {
            name: np.ones(len(examples)) if name in self.powers else traits[name][examples]
            for name in self.trait_names
        }
        states = [reduce(np.union1d, lists) for lists in needed.values()]
        self.blocks.update(zip(needed, self.source.compute_blocks(subset, states), strict=True))
