"""Quadrature over a simulator's noise, through the generator that it draws from.

The generator returns the nodes of a quadrature rule, so that a few calls reproduce the mean and
covariance of Gaussian noise exactly. Monte Carlo draws would need hundreds of calls.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partialmethod
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.special import ndtri

from fastirl.utils.arrays import Floats

type Size = int | Sequence[int] | None

# Univariate distributions, with the number of parameters that precede `size`.
_DISTRIBUTION_PARAMETER_COUNTS = frozendict(
    {
        "standard_exponential": 0,
        **dict.fromkeys(["exponential", "poisson", "standard_gamma", "standard_t"], 1),
        **dict.fromkeys(["beta", "binomial", "gamma", "gumbel", "laplace", "logistic"], 2),
        **dict.fromkeys(["lognormal", "vonmises"], 2),
        "triangular": 3,
    }
)


# NumPy's stubs overload each method by `size`, which no single override can match.
class StratifiedGenerator(np.random.Generator):
    """The generator for call `call_index` of `call_count`, an even number, on `row_count` states.

    Normal noise is shared by all rows. Uniform noise is stratified and antithetic, with a random
    shift per row so that rare events keep their probability. The distributions in
    `_DISTRIBUTION_PARAMETER_COUNTS` transform it by their inverse CDF; others are drawn as usual.
    """

    def __init__(
        self,
        seed: list[int],
        call_index: int,
        call_count: int,
        row_count: int,
        normal_dimension: int,
    ) -> None:
        super().__init__(np.random.PCG64([*seed, call_index]))
        self._call_index, self._call_count, self._row_count = call_index, call_count, row_count
        self._normal_nodes = _compute_normal_nodes(call_count, normal_dimension)[call_index]
        self._shared_rng = np.random.default_rng(seed)
        self._initial_state = self.bit_generator.state
        self.normal_count = self.uniform_count = 0

    @property
    def has_non_gaussian_noise(self) -> bool:
        """Whether any noise was drawn that a few calls do not integrate accurately."""
        return self.uniform_count > 0 or self.bit_generator.state != self._initial_state

    @override
    def standard_normal(  # ty: ignore[incompatible-method-override]
        self, size: Size = None, dtype: DTypeLike = np.float64, out: Floats | None = None
    ) -> Any:
        if out is not None or not self._has_row_axis(size):
            return super().standard_normal(size, dtype, out)  # ty: ignore[no-matching-overload]
        return self._draw_per_row(size, self._draw_normals).astype(dtype)

    @override
    def random(  # ty: ignore[incompatible-method-override]
        self, size: Size = None, dtype: DTypeLike = np.float64, out: Floats | None = None
    ) -> Any:
        if out is not None or not self._has_row_axis(size):
            return super().random(size, dtype, out)  # ty: ignore[no-matching-overload]
        return self._draw_per_row(size, self._draw_uniforms).astype(dtype)

    @override
    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: Size = None) -> Any:  # ty: ignore[incompatible-method-override]
        shape = np.broadcast(loc, scale).shape if size is None else size
        return np.add(loc, np.multiply(scale, self.standard_normal(shape)))

    @override
    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Size = None) -> Any:  # ty: ignore[incompatible-method-override]
        shape = np.broadcast(low, high).shape if size is None else size
        return np.add(low, np.subtract(high, low) * self.random(shape))

    def _draw_by_inverse_cdf(self, distribution: str, *args: object, **kwargs: object) -> Any:
        """Draw from the NumPy method `distribution`, stratified if its parameters are scalars."""
        options, parameter_count = dict(kwargs), _DISTRIBUTION_PARAMETER_COUNTS[distribution]
        size: Any = options.pop(
            "size", args[parameter_count] if len(args) > parameter_count else None
        )
        parameters = args[:parameter_count]
        has_scalar_parameters = all(map(np.isscalar, (*parameters, *options.values())))
        if not has_scalar_parameters or not self._has_row_axis(size):
            return getattr(super(), distribution)(*args, **kwargs)
        table = _compute_quantile_table(distribution, *parameters, **options)
        return table.take((self.random(size) * len(table)).astype(int), mode="clip")

    def _has_row_axis(self, size: Size) -> bool:
        """Return whether the shape `size` has an axis with one entry per state."""
        return size is not None and self._row_count in np.atleast_1d(size)

    def _draw_per_row(self, size: Size, draw_columns: Callable[[int], Floats]) -> Floats:
        """Return `draw_columns(column_count)`, (row_count, column_count), reshaped to `size`."""
        shape = np.array(size, ndmin=1).tolist()
        axis = shape.index(self._row_count)
        del shape[axis]
        table = draw_columns(int(np.prod(shape))).reshape(self._row_count, *shape)
        return np.moveaxis(table, 0, axis)

    def _draw_normals(self, column_count: int) -> Floats:
        """Return the next coordinates of this call's normal node, (row_count, column_count)."""
        nodes = self._normal_nodes[self.normal_count : self.normal_count + column_count]
        self.normal_count += column_count
        if len(nodes) < column_count:  # more than `step` drew during validation
            return super().standard_normal((self._row_count, column_count))
        return np.tile(nodes, (self._row_count, 1))

    def _draw_uniforms(self, column_count: int) -> Floats:
        """Return stratified uniform draws, (row_count, column_count)."""
        self.uniform_count += column_count
        half = self._call_count // 2
        strata = [
            self._shared_rng.permutation(half)[self._call_index % half] for _ in range(column_count)
        ]
        lower = (
            strata + self._shared_rng.random((self._row_count, column_count))
        ) / self._call_count
        is_reflected = (self._shared_rng.random(lower.shape) < 0.5) ^ (self._call_index < half)
        return np.where(is_reflected, 1 - lower, lower)


for _distribution in _DISTRIBUTION_PARAMETER_COUNTS:
    setattr(
        StratifiedGenerator,
        _distribution,
        partialmethod(StratifiedGenerator._draw_by_inverse_cdf, _distribution),
    )


@lru_cache(16)
def _compute_quantile_table(distribution: str, *args: object, **kwargs: object) -> Floats:
    """Return sorted, seeded draws that approximate the inverse CDF of `distribution`."""
    return np.sort(getattr(np.random.default_rng(0), distribution)(*args, **kwargs, size=1 << 18))


@cache
def _compute_normal_nodes(count: int, dimension: int) -> Floats:
    """Return (count, dimension) equiprobable points with mean 0, no skew and unit covariance."""
    half, rng = count // 2, np.random.default_rng(0)
    if not dimension:
        return np.zeros((count, 0))
    # Normal quantiles have too little kurtosis, so use the power of them whose kurtosis is 3.
    powers = (-ndtri((np.arange(half) + 0.5) / count)) ** np.linspace(1, 8, 700)[:, None]
    kurtosis = (powers**4).mean(axis=1) / (powers**2).mean(axis=1) ** 2
    quantiles = powers[np.abs(kurtosis - 3).argmin()]
    candidates = rng.permuted(np.tile(quantiles[:, None], (32, 1, dimension)), axis=1)
    left, singular_values, right = np.linalg.svd(
        candidates * rng.choice([-1, 1], candidates.shape), full_matrices=False
    )
    best = singular_values[:, -1].argmax()  # the Latin hypercube that whitening changes least
    points = np.sqrt(half) * left[best] @ right[best]
    return np.vstack([points, -points])
