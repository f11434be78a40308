"""The rank analysis of a sum of losses.

The null space of a sum is the intersection of its terms' null spaces. Its information factor is the
R of a QR decomposition of their stacked factors.
"""

from collections.abc import Sequence

import numpy as np

from fastirl.base.loss import RankAnalysis
from fastirl.numerics.null_space import compute_null_space_and_factor, compute_orthogonal_complement
from fastirl.utils.arrays import Floats, Ints

# Null vectors have their model's rounding error, so two that differ by less than 1e-8 are equal.
_TOLERANCE_FACTOR = 100.0


def combine_rank_analyses(
    parts: Sequence[RankAnalysis], columns: Sequence[Ints], parameter_count: int
) -> RankAnalysis:
    """Return the analysis of a sum whose term i depends on the coefficients `columns[i]`.

    `local_nullity` is left at 0, since computing it needs the loss.
    """
    # A feature that does not affect a term gets exact zeros in its factor.
    factors = [
        part.information_factor * ~part.is_null_coordinate
        if part.null_space.size
        else part.information_factor
        for part in parts
    ]
    stack = _stack_blocks(factors, columns, parameter_count)
    norms = np.linalg.norm(stack, axis=0)
    scales = np.where(norms > 0, norms, 1.0)
    null_space = structural = _intersect_spaces([p.null_space for p in parts], columns, scales)
    if null_space.size and any(p.structural_null_space.shape != p.null_space.shape for p in parts):
        structural = _intersect_spaces([p.structural_null_space for p in parts], columns, scales)
    rank = parameter_count - null_space.shape[1]
    factor = np.linalg.qr(stack / scales, mode="r") if rank else stack[:0]
    if len(factor) > rank:
        _, singular_values, right_vectors = np.linalg.svd(factor, full_matrices=False)
        factor = singular_values[:rank, None] * right_vectors[:rank]
    feature_scales = _combine_feature_scales(parts, columns, parameter_count)
    return RankAnalysis(null_space, structural, factor * norms, feature_scales=feature_scales)


def _combine_feature_scales(
    parts: Sequence[RankAnalysis], columns: Sequence[Ints], parameter_count: int
) -> Floats | None:
    """Return each feature's largest scale in any term; None if a term has no scales."""
    scales = np.zeros(parameter_count)
    for part, indices in zip(parts, columns, strict=True):
        if part.feature_scales is None:
            return None
        scales[indices] = np.maximum(scales[indices], part.feature_scales)
    return scales


def _intersect_spaces(spaces: Sequence[Floats], columns: Sequence[Ints], scales: Floats) -> Floats:
    """Return a basis of the directions whose entries `columns[i]` lie in `spaces[i]`, for all i."""
    count, is_identified = len(scales), np.zeros(len(scales), bool)
    for space, indices in zip(spaces, columns, strict=True):
        is_identified[indices] |= not space.size
    if is_identified.all():
        return np.zeros((count, 0))
    # Unlike the information factors, the complements do not depend on each term's sample size.
    complements = [
        compute_orthogonal_complement(space * scales[indices, None]).T
        for space, indices in zip(spaces, columns, strict=True)
    ]
    rows = _stack_blocks(complements, columns, count)

    def compute_gram(basis: Floats) -> Floats:
        projected = rows @ basis
        return projected.T @ projected

    magnitudes = np.full(count, _TOLERANCE_FACTOR * np.sqrt(len(spaces)))
    null_space, _ = compute_null_space_and_factor(rows.T @ rows, magnitudes, compute_gram)
    return null_space / scales[:, None]


def _stack_blocks(blocks: Sequence[Floats], columns: Sequence[Ints], column_count: int) -> Floats:
    """Stack the blocks vertically, each in its columns, with zeros elsewhere."""
    stack, start = np.zeros((sum(map(len, blocks)), column_count)), 0
    for block, indices in zip(blocks, columns, strict=True):
        stack[start : start + len(block), indices] = block
        start += len(block)
    return stack
