"""Rotating a weight matrix's gradient into the eigenbases of two covariances: one for its rows, one for its columns."""

from typing import Any

import torch
from torch import Tensor

SIDES = ("rows", "columns")


def eigenbasis(covariance: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, largest first, and the eigenvectors as columns, with the type and device of `like`.

    The work is done on the CPU, since Apple's GPUs have neither float64 nor this decomposition.
    """
    values, vectors = torch.linalg.eigh(covariance.cpu().double())
    return values.flip(0).to(like.dtype).to(like.device), vectors.flip(1).to(like.dtype).contiguous().to(like.device)


def rotate(matrix: Tensor, state: dict[str, Any], back: bool = False) -> Tensor:
    """Return `U^T M V` for a state's `rows_basis` `U` and `columns_basis` `V`, or with `back`, `U M V^T`."""
    if (rows := state.get("rows_basis")) is not None:
        matrix = (rows if back else rows.T) @ matrix
    if (columns := state.get("columns_basis")) is not None:
        matrix = matrix @ (columns.T if back else columns)
    return matrix
