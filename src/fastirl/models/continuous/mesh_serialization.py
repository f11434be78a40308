"""The saved form of a mesh. Its keys are part of the file format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastirl.data.vectors import validate_points
from fastirl.models.continuous.action_windows import MIN_WINDOW_NODES, ActionWindow, GaussianWindow
from fastirl.models.continuous.basis import MAX_FREQUENCY, RegressionNodes
from fastirl.models.continuous.discretization import RegularGrid, ScatteredNodes
from fastirl.models.continuous.markov_chain import Mesh
from fastirl.models.continuous.quadrature import (
    MIN_ACTION_NODES,
    ActionQuadrature,
    DiscreteActions,
)
from fastirl.models.continuous.spaces import Box
from fastirl.models.continuous.spec import ContinuousSpec
from fastirl.utils.arrays import validate_integer, validate_number
from fastirl.utils.exceptions import InputError


def serialize_mesh(mesh: Mesh) -> dict[str, object]:
    """Return the plain data from which `deserialize_mesh` rebuilds `mesh`."""
    nodes, rule = mesh.states, mesh.actions
    definition = {
        "bounds": (mesh.box.low, mesh.box.high),
        "states": nodes.knot_count if isinstance(nodes, RegularGrid) else nodes.points,
        "draws": mesh.draw_count,
        "level": mesh.level,
    }
    if isinstance(rule, ActionQuadrature):
        definition |= {
            "action_nodes": rule.nodes_per_axis,
            "centre": rule.center_coefficients,
            "reach": rule.sinh_scale,
        }
    if isinstance(nodes, RegressionNodes):
        definition |= {
            "frame": (nodes.frame.low, nodes.frame.high),
            "terms": nodes.cosine_terms,
            "ridge": nodes.ridge,
        }
    if isinstance(rule, ActionWindow):
        definition |= {
            "radius": rule.radius,
            "degree": rule.degree,
            "gaussian": isinstance(rule, GaussianWindow),
        }
    return definition


def deserialize_mesh(definition: Mapping[str, Any], spec: ContinuousSpec) -> Mesh:
    """Rebuild a mesh for `spec`, validating everything that the kernels assume."""
    box, dimension = (
        Box.from_bounds(definition["bounds"], "The mesh's bounds"),
        len(spec.state_bounds),
    )
    if isinstance(definition["states"], int):
        nodes = RegularGrid(
            box, validate_integer(definition["states"], "The mesh's knots", minimum=3)
        )
    elif "terms" in definition:
        nodes = _deserialize_regression_nodes(definition, dimension)
    else:
        nodes = ScatteredNodes(
            validate_points(definition["states"], dimension, "The mesh's states"), box, None
        )
    draw_count = validate_integer(definition["draws"], "The mesh's draws", minimum=1)
    is_valid = (
        len(box) == dimension and draw_count in (1, draw_count // 2 * 2) and draw_count <= 1 << 16
    )
    if isinstance(spec.actions, Box):
        center_coefficients, sinh_scale = (
            validate_points(definition[key], len(spec.actions), f"The mesh's {key}")
            for key in ("centre", "reach")
        )
        minimum = MIN_WINDOW_NODES if isinstance(nodes, RegressionNodes) else MIN_ACTION_NODES
        nodes_per_axis = validate_integer(
            definition["action_nodes"], "The mesh's action nodes", minimum=minimum
        )
        rule = ActionQuadrature(spec.actions, nodes_per_axis, center_coefficients, sinh_scale[0])
        if isinstance(nodes, RegressionNodes):
            (radius,) = validate_points(
                definition["radius"], len(spec.actions), "The mesh's radius"
            )
            degree = validate_integer(definition["degree"], "The mesh's degree", minimum=2)
            rule = (GaussianWindow if definition["gaussian"] else ActionWindow)(
                **vars(rule), radius=radius, degree=degree
            )
            is_valid &= degree % 2 == 0 and degree <= 16 and bool((radius > 0).all())
        is_valid &= len(center_coefficients) == dimension + 1 and bool((sinh_scale > 0).all())
    else:
        rule = DiscreteActions(spec.actions)
    if not is_valid:
        raise InputError("The saved mesh is inconsistent with the model's bounds or noise.")
    return Mesh(
        nodes,
        rule,
        draw_count,
        box,
        validate_integer(definition["level"], "The mesh's level", minimum=-2),
    )


def _deserialize_regression_nodes(definition: Mapping[str, Any], dimension: int) -> RegressionNodes:
    frame, terms = Box.from_bounds(definition["frame"], "The mesh's frame"), definition["terms"]
    is_valid = len(frame) == dimension and terms.dtype.kind == "i" and terms.shape[1:] == (3,)
    if not (is_valid and ((terms >= 0) & (terms <= (MAX_FREQUENCY + 1) * dimension)).all()):
        raise InputError("The saved basis is inconsistent with the model's state dimension.")
    points = validate_points(definition["states"], dimension, "The mesh's states")
    return RegressionNodes(
        points,
        frame,
        terms.astype(np.int64),
        validate_number(definition["ridge"], "The mesh's ridge", minimum=0),
    )
