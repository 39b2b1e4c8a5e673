"""The gradient norm, and Adam's or Soap's step, in compiled code."""

import inspect
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from sb3_recurrent.hooks import has_step_hooks
from sb3_recurrent.kernels import load_compiled, run_jobs
from sb3_recurrent.optimizers.soap import Soap, refresh_bases, step_size
from sb3_recurrent.stock import is_ours

_PLAIN_ADAM = {"weight_decay": 0, "amsgrad": False, "maximize": False, "differentiable": False, "fused": True}
_STATE_KEYS = {
    torch.optim.Adam: ("exp_avg", "exp_avg_sq", "step"),
    Soap: ("mean", "mean_square", "rows_basis", "rows_covariance", "columns_basis", "columns_covariance"),
}
_NOT_ROTATED = torch.empty(0, 0, dtype=torch.float32)
_SIZE_WORTH_TWO_THREADS = {torch.optim.Adam: 100_000, Soap: 10_000}


class _Checked(NamedTuple):
    """A weight and its optimizer state, found fit for a kernel. The views keep the addresses from being used again."""

    addresses: list[int]
    views: list[np.ndarray]


class _Entry(NamedTuple):
    group: dict[str, Any]
    state: dict[str, Any]
    gradient: Tensor
    checked: _Checked


_checked: WeakKeyDictionary[Optimizer, dict[int, _Checked]] = WeakKeyDictionary()


class CompiledStep:
    """Stands in for `TorchStep`. It holds the addresses of the gradients as they are now, until `renew` is called."""

    def __init__(self, optimizer: Optimizer, entries: list[_Entry]) -> None:
        self._is_soap, self._entries, self._groups = type(optimizer) is Soap, entries, optimizer.param_groups
        rows = [(entry.checked.views[0].size, entry.gradient.data_ptr(), *entry.checked.addresses[:4]) for entry in entries]
        self._table = np.array(rows, np.int64).reshape(-1, 6)
        self._weights = [weight for group in self._groups for weight in group["params"]]
        self._used = [weight for weight in self._weights if weight.grad is not None]
        self._is_used = [weight.grad is not None for weight in self._weights]
        self._gradients, self._is_outdated = [entry.gradient for entry in entries], False
        self._shares = [list(range(len(entries)))]
        """For each thread, the entries that it steps."""
        if torch.get_num_threads() > 1 and self._table[:, 0].sum() >= _SIZE_WORTH_TWO_THREADS[type(optimizer)]:
            views = [entry.checked.views for entry in entries]
            self._shares = _halves([it[0].size * (1 + len(it[3]) + len(it[5]) if self._is_soap else 1) for it in views])

    def renew(self) -> bool:
        """Take the present gradients, and return whether they fit. Nobody else may have touched the optimizer since."""
        gradients = [weight.grad for weight in self._weights]
        if self._is_outdated or [gradient is not None for gradient in gradients] != self._is_used:
            return False
        if list(map(Tensor.data_ptr, self._used)) != self._table[:, 2].tolist():  # A `forward` has assigned to `.data`.
            return False
        self._gradients = [gradient for gradient in gradients if gradient is not None]
        self._table[:, 1] = list(map(Tensor.data_ptr, self._gradients))
        sizes = [gradient.nbytes // 4 for gradient in self._gradients]
        return sizes == self._table[:, 0].tolist() and all(map(Tensor.is_contiguous, self._gradients))

    def gradient_norm(self) -> float:
        return load_compiled("adam").gradient_norm(self._table)

    def take(self, gradient_scale: float) -> None:
        step = self._step_soap if self._is_soap else self._step_adam
        run_jobs([partial(step, share, gradient_scale) for share in self._shares], len(self._shares) > 1)

    def _step_adam(self, share: list[int], gradient_scale: float) -> None:
        for group in self._groups:
            rows = share if len(self._groups) == 1 else [row for row in share if self._entries[row].group is group]
            table = self._table if len(rows) == len(self._table) else self._table[rows]
            load_compiled("adam").step(table, gradient_scale, float(group["lr"]), *map(float, group["betas"]), group["eps"])

    def _step_soap(self, share: list[int], gradient_scale: float) -> None:
        # All arguments come first, since the kernel pushes this code out of the cache.
        calls = []
        for row in share:
            group, state, _, (_, views) = self._entries[row]
            state["step"] += 1
            rates = 1 - float(group["lr"]) * group["weight_decay"], float(step_size(group, state["step"]))
            gradient = self._gradients[row].numpy().reshape(views[0].shape)
            calls.append((gradient, *views, gradient_scale, *group["betas"], group["eps"], *rates))
        kernel = load_compiled("soap")
        for arguments in calls:
            kernel.step(*arguments)
        for group, state, *_ in map(self._entries.__getitem__, share):
            if state["step"] % group["refresh_every"] == 0:
                refresh_bases(state)
                self._is_outdated = True  # The state has new tensors.


def compiled_step(optimizer: Optimizer) -> CompiledStep | None:
    """Return the compiled step, or `None` unless it does exactly what `optimizer.step()` would."""
    keys, is_soap = _STATE_KEYS.get(type(optimizer)), type(optimizer) is Soap
    if keys is None or has_step_hooks(optimizer) or _has_patched_step(type(optimizer)):
        return None
    before, entries = _checked.get(optimizer, {}), []
    now = _checked[optimizer] = {}
    for group in optimizer.param_groups:
        if not (is_soap or _PLAIN_ADAM.items() <= group.items()):
            return None
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            if not (state := optimizer.state.get(weight)):
                if is_soap or not _is_readable(weight):  # The optimizer makes it, in a first step of its own.
                    return None
                state = optimizer.state[weight] = _first_adam_state(weight)
            tensors = [weight, *[state.get(key, _NOT_ROTATED) for key in keys]]
            try:
                addresses = list(map(Tensor.data_ptr, tensors))
            except TypeError:
                return None
            checked = before.get(id(weight))
            if checked is None or checked.addresses != addresses:
                if not (views := _soap_views(tensors) if is_soap else _adam_views(tensors)):
                    return None
                checked = _Checked(addresses, views)
            if not (_is_readable(gradient) and gradient.numel() == checked.views[0].size) or id(weight) in now:
                return None
            now[id(weight)] = checked
            entries.append(_Entry(group, state, gradient, checked))
    return CompiledStep(optimizer, entries) if load_compiled("adam") and (not is_soap or load_compiled("soap")) else None


def _has_patched_step(kind: type[Optimizer]) -> bool:
    """Return whether a script has replaced or wrapped the class's `step`. torch puts wrappers of its own around it."""
    return not is_ours(inspect.unwrap(kind.step, stop=lambda step: not is_ours(step)))


def _first_adam_state(weight: Tensor) -> dict[str, Tensor]:
    """Return what torch's first step would start from. That step would import `torch._dynamo`, which takes seconds."""
    return {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


def _adam_views(tensors: list[Tensor]) -> list[np.ndarray]:
    sizes_fit = [tensor.numel() for tensor in tensors] == [tensors[0].numel()] * 3 + [1]
    return [tensor.detach().numpy() for tensor in tensors] if sizes_fit and all(map(_is_readable, tensors)) else []


def _soap_views(tensors: list[Tensor]) -> list[np.ndarray]:
    """Return matrices, a vector being one row. The kernel checks their shapes."""
    if not all(map(_is_readable, tensors)):
        return []
    return [(tensor.flatten(1) if tensor.ndim > 1 else tensor.view(1, -1)).detach().numpy() for tensor in tensors]


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()


def _halves(costs: list[int]) -> list[list[int]]:
    """Divide the indices of `costs` into two lists of about equal cost."""
    shares: list[list[int]] = [[], []]
    totals = [0, 0]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        lighter = int(totals[1] < totals[0])
        shares[lighter].append(index)
        totals[lighter] += costs[index]
    return shares
