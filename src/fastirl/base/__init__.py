"""Everything that a new model family needs. docs/architecture.md explains the interfaces."""

from fastirl.base.loss import (
    CurvatureKind,
    CurvatureOperator,
    Evaluation,
    FeasibilityCut,
    GroupScores,
    Loss,
    LossInfo,
    Method,
    RankAnalysis,
)
lazy from fastirl.base.agent import Agent, DeployableSolution, VectorAgent
lazy from fastirl.base.attribute_scaling import AttributeScaling
lazy from fastirl.base.coarsening import Coarsening
lazy from fastirl.base.conventions import compute_loss_normalizer
lazy from fastirl.base.diagnostics import (
    Divergences,
    Identifiability,
    Plotting,
    PolicyComparison,
    SummaryNotes,
)
lazy from fastirl.base.error_sources import (
    CountPerturbation,
    FirstStage,
    MeshAssessment,
    MonteCarlo,
    NoiseProbing,
    Refinement,
)
lazy from fastirl.base.finite_mdp import FiniteMdp, Tabulation
lazy from fastirl.base.fitted_basis import BasisErrors, FittedBasis
lazy from fastirl.base.latent_types import LatentTypes
lazy from fastirl.base.model import Capability, Members, Model, ModelTags, Partition, Shard
lazy from fastirl.base.parameters import validate_theta
lazy from fastirl.base.plot_specs import (
    Curve,
    CurvePlot,
    Heatmap,
    IntervalPlot,
    MultiPanelPlot,
    PlotSpec,
    ScatterPlot,
)
lazy from fastirl.base.prediction import (
    ChoiceCounting,
    ChoiceCounts,
    Discounting,
    Modification,
    Outcomes,
    Prediction,
)
lazy from fastirl.base.rewards import NonlinearLoss, NonlinearReward, RewardMesh
lazy from fastirl.base.solution import DeterministicSolution, DifferentiableSolution
lazy from fastirl.base.transition_check import TransitionCheck, TransitionMismatch
lazy from fastirl.data.episodes import Episodes
lazy from fastirl.data.groups import Groups, expand_groups
lazy from fastirl.numerics.segments import sum_segments
lazy from fastirl.utils.arrays import Bools, Floats, Ints
lazy from fastirl.utils.exceptions import FitError, InputError
lazy from fastirl.utils.serializable import Serializable
lazy from fastirl.utils.typing import ThetaLike

__all__ = [
    "Agent",
    "AttributeScaling",
    "BasisErrors",
    "Bools",
    "Capability",
    "ChoiceCounting",
    "ChoiceCounts",
    "Coarsening",
    "CountPerturbation",
    "CurvatureKind",
    "CurvatureOperator",
    "Curve",
    "CurvePlot",
    "DeployableSolution",
    "DeterministicSolution",
    "DifferentiableSolution",
    "Discounting",
    "Divergences",
    "Episodes",
    "Evaluation",
    "FeasibilityCut",
    "FiniteMdp",
    "FirstStage",
    "FitError",
    "FittedBasis",
    "Floats",
    "GroupScores",
    "Groups",
    "Heatmap",
    "Identifiability",
    "InputError",
    "IntervalPlot",
    "Ints",
    "LatentTypes",
    "Loss",
    "LossInfo",
    "Members",
    "MeshAssessment",
    "Method",
    "Model",
    "ModelTags",
    "Modification",
    "MonteCarlo",
    "MultiPanelPlot",
    "NoiseProbing",
    "NonlinearLoss",
    "NonlinearReward",
    "Outcomes",
    "Partition",
    "PlotSpec",
    "Plotting",
    "PolicyComparison",
    "Prediction",
    "RankAnalysis",
    "Refinement",
    "RewardMesh",
    "ScatterPlot",
    "Serializable",
    "Shard",
    "SummaryNotes",
    "Tabulation",
    "ThetaLike",
    "TransitionCheck",
    "TransitionMismatch",
    "VectorAgent",
    "compute_loss_normalizer",
    "expand_groups",
    "sum_segments",
    "validate_theta",
]
