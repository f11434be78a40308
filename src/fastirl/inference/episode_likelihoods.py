"""The log-likelihood of each episode at an estimate."""

import numpy as np
import pandas as pd

from fastirl.data.groups import Groups
from fastirl.estimation.estimate import Estimate


def compute_episode_log_likelihoods(estimate: Estimate) -> pd.Series:
    """Implement `Fit.episode_log_likelihoods`, for an estimate without a discount in theta."""
    data = estimate.problem.demonstrations
    evaluation = estimate.problem.model.build_loss(data, "mle").evaluate(estimate.theta)
    parts = []
    for partition in data.iter_partitions():
        (indices,) = np.nonzero((partition.weights > 0) & (partition.lengths > 0))
        count, lengths = len(indices), partition.lengths[indices].astype(np.int64)
        groups = Groups(np.arange(count + 1), indices, 0 * lengths, lengths, np.ones(count))
        local = evaluation.with_partition(partition) if data.is_out_of_core else evaluation
        values = np.where(partition.weights > 0, 0.0, np.nan)
        values[indices] = local.compute_log_likelihoods(groups)
        parts.append(pd.Series(values, partition.names))
    series = pd.concat(parts, ignore_index=partition.names is None)
    return series.rename("log_likelihood").rename_axis(data.episode_noun)
