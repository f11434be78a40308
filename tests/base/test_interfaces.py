"""The defaults of `fastirl.base`, and the closure of its interfaces under pooling."""

import ast
import inspect
from abc import abstractmethod

import numpy as np
import pytest
from locations import ROOT_DIRECTORY
from logit_family import Logit
from small_models import assert_allclose, assert_input_error

from fastirl import Demonstrations, Pooled, base
from fastirl.base import Capability, Evaluation, Loss
from fastirl.losses.sum import SumEvaluation, SumLoss

INHERITED_MEMBERS = {
    # A starting point that lowers one term need not lower the sum.
    SumLoss: {"propose_starts"},
    SumEvaluation: {
        # These cache the `compute_*` methods.
        *("gradient", "hessian", "information"),
        # A group may span shards, and its leverage correction is not linear in their scores.
        "sum_low_leverage_products",
        # Out-of-core episodes cannot be pooled.
        "with_partition",
        # A mixture contains its pool or its shards, and is never a term of a sum.
        "type_probabilities",
    },
}


@pytest.mark.parametrize(("interface", "cls"), [(Loss, SumLoss), (Evaluation, SumEvaluation)])
def test_sum_overrides_every_public_member(interface, cls):
    public_members = {name for name in vars(interface) if not name.startswith("_")}
    assert public_members - vars(cls).keys() == INHERITED_MEMBERS[cls]


class ActionCounting(Capability):
    missing_message = "cannot count its actions."

    @abstractmethod
    def count_actions(self): ...

    @classmethod
    def combine(cls, members):
        return PooledActionCounting(members) if members.is_complete else None


class PooledActionCounting(ActionCounting):
    def __init__(self, members):
        self.members = members

    def count_actions(self):
        return sum(self.members.map(lambda member, _: member.count_actions()).values())


class CountingLogit(Logit, ActionCounting):
    def count_actions(self):
        return self.features.shape[1]


def test_new_capability_works_through_pooled():
    models = [CountingLogit(np.zeros((1, count, 1)), ("a",)) for count in (2, 5)]
    assert models[0].require_capability(ActionCounting).count_actions() == 2
    assert Pooled(models).require_capability(ActionCounting).count_actions() == 7
    incomplete = Pooled([*models, Logit(np.zeros((1, 2, 1)), ("a",))])
    assert incomplete.get_capability(ActionCounting) is None
    with assert_input_error("A Pooled model cannot count its actions"):
        incomplete.require_capability(ActionCounting)


def analyze_logit_rank(features):
    rng = np.random.default_rng(1)
    state_count, action_count, feature_count = features.shape
    states, actions = (rng.integers(size, size=(500, 4)) for size in (state_count, action_count))
    model = Logit(features, tuple(map(str, range(feature_count))))
    loss = model.build_loss(Demonstrations(states, actions), "mle")
    return loss.analyze_rank(), loss.evaluate(np.zeros(feature_count)).information


SCALES = [1e-12, 1e-4, 1.0, 1e7, 1e12]


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("other_scale", SCALES)
def test_default_rank_analysis_finds_duplicated_and_constant_features(scale, other_scale):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 20, 7))
    constant = np.tile(rng.normal(size=(20, 1)), 7)
    scales = np.array([scale, other_scale, other_scale, scale])
    analysis, information = analyze_logit_rank(np.stack([x, x, constant, y], axis=2) * scales)
    assert analysis.is_null_coordinate.tolist() == [False, False, True, False]
    null_space = analysis.null_space * scales[:, None]
    (duplicate,) = null_space.T[null_space[0] != 0]
    assert null_space.shape == (4, 2)
    assert_allclose(duplicate / duplicate[0], np.array([1, -1, 0, 0]))
    factor = analysis.information_factor / scales
    assert_allclose(factor.T @ factor, information / np.outer(scales, scales))


def test_default_rank_analysis_keeps_independent_features_at_any_scale():
    features = np.random.default_rng(0).normal(size=(20, 7, len(SCALES) + 1))
    features[..., -1] += 1e7  # a large offset does not make a feature constant
    assert analyze_logit_rank(features * [*SCALES, 1])[0].null_space.shape == (6, 0)


@pytest.mark.parametrize("scale", [0, *SCALES])
def test_default_rank_analysis_finds_a_single_constant_feature(scale):
    constant = np.tile(np.random.default_rng(0).normal(size=(20, 1, 1)), (7, 1))
    assert analyze_logit_rank(scale * constant)[0].is_null_coordinate.tolist() == [True]


def test_example_imports_only_from_base():
    nodes = ast.walk(ast.parse((ROOT_DIRECTORY / "examples/logit_family.py").read_text()))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name.startswith("fastirl")} == {"fastirl.base"}


def test_base_exports_every_capability():
    exports = [getattr(base, name) for name in base.__all__]
    capabilities = {
        cls
        for cls in Capability.__subclasses__()
        if inspect.getmodule(cls).__name__.startswith("fastirl.base.")
    }
    # Formulas belong to the built-in families.
    assert {cls.__name__ for cls in capabilities if cls not in exports} == {"FormulaFeatures"}
