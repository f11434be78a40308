"""Nonlinear rewards: any `torch.nn.Module` from features to a reward.

Needs the `torch` extra. `import fastirl` alone never loads PyTorch.
"""

from fastirl.api.neural.autograd import Loss, soft_value
from fastirl.api.neural.result import NeuralFit
from fastirl.api.neural.training import clone, fit

__all__ = ["Loss", "NeuralFit", "clone", "fit", "soft_value"]
