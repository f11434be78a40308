"""A double-precision copy of the user's network, with standardized inputs and a bias."""

import copy
from collections.abc import Callable

import numpy as np
import torch

from fastirl.utils.arrays import Floats
from fastirl.utils.exceptions import InputError


class RewardNetwork(torch.nn.Module):
    """Maps features in the user's units, (m, d), to `network(standardized) + level`."""

    # Saved fits store `centre`, `scale` and `level` under these names.
    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, network: object, feature_count: int) -> None:
        super().__init__()
        if not isinstance(network, torch.nn.Module):
            raise InputError(f"network is a {type(network).__name__}. Give a torch.nn.Module.")
        self.network = copy.deepcopy(network).to("cpu", torch.float64)
        self.level = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("centre", torch.zeros(feature_count, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(feature_count, dtype=torch.float64))
        # The line search needs a deterministic loss, so dropout is disabled.
        self.eval()
        try:
            with torch.no_grad():
                self(torch.ones(2, feature_count))
        except RuntimeError as error:
            raise InputError(
                f"The network cannot take a batch of {feature_count} features, "
                f"(m, {feature_count}): {error}."
            ) from None

    def fit_standardization(self, features: torch.Tensor) -> None:
        """Set `centre` and `scale` so that `features`, (m, d), get mean 0 and variance 1."""
        deviation = features.std(dim=0, correction=0)
        self.centre.copy_(features.mean(dim=0))
        self.scale.copy_(torch.where(deviation > 1e-12 * self.centre.abs(), deviation, 1.0))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self._apply_network(self._standardize_features(features))

    def bind_features(self, features: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Standardize `features` once; return a function for their current rewards."""
        inputs = self._standardize_features(features)
        version = inputs._version

        def compute_bound_rewards() -> torch.Tensor:
            # If the network modified its input in place, standardize again.
            return self._apply_network(inputs) if inputs._version == version else self(features)

        return compute_bound_rewards

    def _standardize_features(self, features: torch.Tensor) -> torch.Tensor:
        return (features.to(self.centre) - self.centre).div_(self.scale)

    def _apply_network(self, inputs: torch.Tensor) -> torch.Tensor:
        rewards = self.network(inputs) + self.level
        return rewards.squeeze(-1) if rewards.ndim == inputs.ndim else rewards

    def of(self, features: Floats) -> Floats:
        """Return the rewards, (m,) or (m, A), of a NumPy array of features, (m, d)."""
        with torch.no_grad():
            return self(torch.tensor(np.asarray(features, float))).numpy()
