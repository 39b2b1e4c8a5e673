"""The gradient norm, and the step of Adam, RMSprop or Soap, in compiled code."""

import inspect
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam, Optimizer, RMSprop

from sb3_recurrent.hooks import has_step_hooks
from sb3_recurrent.kernels import load_compiled, run_jobs
from sb3_recurrent.optimizers.soap import Soap, refresh_bases, step_size
from sb3_recurrent.stock import is_ours

_NOT_ROTATED = torch.empty(0, 0, dtype=torch.float32)
_PLAIN = {"weight_decay": 0, "maximize": False, "differentiable": False}


class _Kind(NamedTuple):
    kernel: str
    settings: dict[str, Any]
    """Those that the kernel assumes."""
    state_keys: tuple[str, ...]
    size_worth_two_threads: int


_SOAP_KEYS = ("mean", "mean_square", "rows_basis", "rows_covariance", "columns_basis", "columns_covariance")
_KINDS = {
    Adam: _Kind("adam", _PLAIN | {"amsgrad": False, "fused": True}, ("exp_avg", "exp_avg_sq", "step"), 100_000),
    RMSprop: _Kind("rmsprop", _PLAIN | {"momentum": 0, "centered": False}, ("square_avg", "step"), 100_000),
    Soap: _Kind("soap", {}, _SOAP_KEYS, 10_000),
}


class _Checked(NamedTuple):
    """A weight and its optimizer state, found fit for a kernel. The aliases keep the addresses from being used again."""

    addresses: list[int]
    aliases: list[Tensor]
    n_rows: int
    cost: int


class _Entry(NamedTuple):
    group: dict[str, Any]
    state: dict[str, Any]
    weight: Any
    checked: _Checked


_checked: WeakKeyDictionary[Optimizer, dict[int, _Checked]] = WeakKeyDictionary()


class CompiledStep:
    """Stands in for `TorchStep`. It knows the gradients by their addresses, so call `renew` whenever they are replaced."""

    def __init__(self, optimizer: Optimizer, entries: list[_Entry]) -> None:
        kind = _KINDS[type(optimizer)]
        self._is_soap, self._kernel, self._entries = type(optimizer) is Soap, load_compiled(kind.kernel), entries
        rows = [(it.weight.numel(), it.weight.grad.data_ptr(), *it.checked.addresses, it.checked.n_rows) for it in entries]
        self._table = np.array(rows, np.int64).reshape(len(rows), 4 + len(kind.state_keys))
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._used = [entry.weight for entry in entries]
        self._is_used = [weight.grad is not None for weight in self._weights]
        self._is_outdated = False
        is_halved = torch.get_num_threads() > 1 and self._table[:, 0].sum() >= kind.size_worth_two_threads
        shares = _halves([entry.checked.cost for entry in entries]) if is_halved else [list(range(len(entries)))]
        self._calls = [self._with_like_settings(share) for share in shares]
        """For each thread, the table's rows in each of its calls."""

    def renew(self) -> bool:
        """Take the present gradients, and return whether they fit. Nobody else may have touched the optimizer since."""
        gradients = [weight.grad for weight in self._weights]
        if self._is_outdated or [gradient is not None for gradient in gradients] != self._is_used:
            return False
        if list(map(Tensor.data_ptr, self._used)) != self._table[:, 2].tolist():  # A `forward` has assigned to `.data`.
            return False
        gradients = [gradient for gradient in gradients if gradient is not None]
        self._table[:, 1] = list(map(Tensor.data_ptr, gradients))
        sizes = [gradient.nbytes // 4 for gradient in gradients]
        return sizes == self._table[:, 0].tolist() and all(map(Tensor.is_contiguous, gradients))

    def gradient_norm(self) -> float:
        return load_compiled("adam").gradient_norm(self._table)

    def take(self, gradient_scale: float) -> None:
        run_jobs([partial(self._step, calls, gradient_scale) for calls in self._calls], len(self._calls) > 1)

    def _with_like_settings(self, rows: list[int]) -> list[list[int]]:
        """Sort rows by their group and, for `Soap`, by their number of steps, on which the step's size depends."""
        calls = defaultdict(list)
        for row in rows:
            entry = self._entries[row]
            calls[id(entry.group), self._is_soap and entry.state["step"]].append(row)
        return list(calls.values())

    def _step(self, calls: list[list[int]], gradient_scale: float) -> None:
        for rows in calls:
            group, table = self._entries[rows[0]].group, self._table.take(rows, 0)
            decays = group["betas"] if "betas" in group else [group["alpha"]]
            rate, settings = float(group["lr"]), (*map(float, decays), group["eps"])
            if not self._is_soap:
                self._kernel.step(table, gradient_scale, rate, *settings)
                continue
            states = [self._entries[row].state for row in rows]
            n_steps = states[0]["step"] + 1
            for state in states:
                state["step"] = n_steps
            size = float(step_size(group, n_steps))
            self._kernel.step(table, gradient_scale, *settings, 1 - rate * group["weight_decay"], size)
            if n_steps % group["refresh_every"] == 0:
                self._is_outdated = True  # The states get new tensors.
                for state in states:
                    refresh_bases(state)


def compiled_step(optimizer: Optimizer) -> CompiledStep | None:
    """Return the compiled step, or `None` unless it does exactly what `optimizer.step()` would."""
    kind, is_soap = _KINDS.get(type(optimizer)), type(optimizer) is Soap
    if kind is None or has_step_hooks(optimizer) or _has_patched_step(type(optimizer)):
        return None
    before, entries = _checked.get(optimizer, {}), []
    now = _checked[optimizer] = {}
    for group in optimizer.param_groups:
        if not kind.settings.items() <= group.items():
            return None
        for weight in group["params"]:
            gradient, state = weight.grad, optimizer.state.get(weight)
            if gradient is None:
                continue
            if not state:
                if type(optimizer) is not Adam or not _is_readable(
                    weight
                ):  # The optimizer makes it, in a first step of its own.
                    return None
                state = optimizer.state[weight] = _first_adam_state(weight)
            tensors = [weight, *[state.get(key, _NOT_ROTATED) for key in kind.state_keys]]
            try:
                addresses = list(map(Tensor.data_ptr, tensors))
            except TypeError:
                return None
            checked = before.get(id(weight))
            if checked is None or checked.addresses != addresses:
                checked = _check(tensors, addresses, is_soap)
            if (
                not (checked and _is_readable(gradient) and gradient.numel() == weight.numel() == checked.aliases[0].numel())
                or id(weight) in now
            ):
                return None
            now[id(weight)] = checked
            entries.append(_Entry(group, state, weight, checked))
    return CompiledStep(optimizer, entries) if load_compiled("adam") and load_compiled(kind.kernel) else None


def _has_patched_step(kind: type[Optimizer]) -> bool:
    """Return whether a script has replaced or wrapped the class's `step`. torch puts wrappers of its own around it."""
    return not is_ours(inspect.unwrap(kind.step, stop=lambda step: not is_ours(step)))


def _first_adam_state(weight: Tensor) -> dict[str, Tensor]:
    """Return what torch's first step would start from. That step would import `torch._dynamo`, which takes seconds."""
    return {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


def _check(tensors: list[Tensor], addresses: list[int], is_soap: bool) -> _Checked | None:
    """Return `None` unless a weight and its state have the sizes and the layout that the kernel trusts them to have."""
    weight, size = tensors[0], tensors[0].numel()
    if not (size and all(map(_is_readable, tensors))):
        return None
    n_rows = len(weight) if weight.ndim > 1 else 1
    sizes, cost = [size] * (len(tensors) - 1) + [1], size
    if is_soap:
        sides = [0 if basis is _NOT_ROTATED else side for basis, side in ((tensors[3], n_rows), (tensors[5], size // n_rows))]
        sizes, cost = [size] * 3 + [sides[0] ** 2] * 2 + [sides[1] ** 2] * 2, size * (1 + sum(sides))
    fits = [tensor.numel() for tensor in tensors] == sizes
    return _Checked(addresses, [tensor.detach() for tensor in tensors], n_rows, cost) if fits else None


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
