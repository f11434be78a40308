"""A NumPy function as a PyTorch operator with first and second derivatives.

Each backward pass is itself an operator, so PyTorch can differentiate it again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fastirl.utils.arrays import Floats


class FunctionEvaluation(ABC):
    """A function's value and derivatives at one point."""

    value: Floats | float

    @abstractmethod
    def compute_gradient(self, weights: Floats) -> Floats:
        """Return the gradient of `sum(weights * value)`, shaped like the point."""

    @abstractmethod
    def multiply_jacobian(self, direction: Floats) -> Floats | float:
        """Return the derivative of `value` along `direction`, shaped like `value`."""

    @abstractmethod
    def multiply_hessian(self, weights: Floats, direction: Floats) -> Floats:
        """Return the derivative of `compute_gradient(weights)` along `direction`."""


def apply_function(evaluate: Callable[[Floats], FunctionEvaluation], point: Tensor) -> Tensor:
    """Return the value at `point`, with the dtype and device of `point`."""
    return _ValueOperator.apply(evaluate(_to_array(point)), point)


# PyTorch's stubs declare `backward` with variadic arguments, hence the ignored override errors.
class _ValueOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evaluation: FunctionEvaluation, point: Tensor) -> Tensor:
        _save_inputs(ctx, evaluation, point)
        return _to_tensor(evaluation.value, point)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:  # ty: ignore[incompatible-method-override]
        return None, _GradientOperator.apply(ctx.evaluation, *ctx.saved_tensors, weights)


class _GradientOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evaluation: FunctionEvaluation, point: Tensor, weights: Tensor) -> Tensor:
        _save_inputs(ctx, evaluation, point, weights)
        return _to_tensor(evaluation.compute_gradient(_to_array(weights)), point)

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:  # ty: ignore[incompatible-method-override]
        evaluation, (point, weights) = ctx.evaluation, ctx.saved_tensors
        needs_weights = ctx.needs_input_grad[2]
        return (
            None,
            _multiply_hessian(evaluation, point, weights, direction),
            _JacobianProduct.apply(evaluation, point, direction) if needs_weights else None,
        )


class _JacobianProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, evaluation: FunctionEvaluation, point: Tensor, direction: Tensor
    ) -> Tensor:
        _save_inputs(ctx, evaluation, point, direction)
        return _to_tensor(evaluation.multiply_jacobian(_to_array(direction)), point)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:  # ty: ignore[incompatible-method-override]
        evaluation, (point, direction) = ctx.evaluation, ctx.saved_tensors
        return (
            None,
            _multiply_hessian(evaluation, point, weights, direction),
            _GradientOperator.apply(evaluation, point, weights),
        )


class _HessianProduct(torch.autograd.Function):
    """Differentiable in `direction`, which `torch.autograd.functional.hvp` requires."""

    @staticmethod
    def forward(
        ctx: Any, evaluation: FunctionEvaluation, point: Tensor, weights: Tensor, direction: Tensor
    ) -> Tensor:
        _save_inputs(ctx, evaluation, point, weights)
        product = evaluation.multiply_hessian(_to_array(weights), _to_array(direction))
        return _to_tensor(product, point)

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:  # ty: ignore[incompatible-method-override]
        product = _HessianProduct.apply(ctx.evaluation, *ctx.saved_tensors, direction)
        return None, None, None, product


class _NonDifferentiable(torch.autograd.Function):
    """The identity. PyTorch runs its backward pass only if that derivative is requested."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:  # ty: ignore[incompatible-method-override]
        raise NotImplementedError(
            "fastirl.neural implements first and second derivatives only. For a third derivative, "
            "take finite differences of the second."
        )


def _multiply_hessian(
    evaluation: FunctionEvaluation, point: Tensor, weights: Tensor, direction: Tensor
) -> Tensor:
    guarded = map(_NonDifferentiable.apply, (point, weights))
    return _HessianProduct.apply(evaluation, *guarded, direction)


def _save_inputs(ctx: Any, evaluation: FunctionEvaluation, *tensors: Tensor) -> None:
    ctx.evaluation = evaluation
    ctx.save_for_backward(*tensors)


def _to_array(tensor: Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float64).numpy()


def _to_tensor(array: Floats | float, like: Tensor) -> Tensor:
    return torch.as_tensor(np.asarray(array)).to(like)
