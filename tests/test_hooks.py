"""A torch that keeps its hooks under other names: nothing fails, and no stand-in runs that might skip one."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sb3_recurrent import hooks
from sb3_recurrent.fast.optimizers import compiled_step
from tests.scripted import small_model, weights

GLOBAL_TABLES = [
    (module, name)
    for module in (hooks._EVERY_MODULE, hooks._EVERY_OPTIMIZER)
    for name in vars(module)
    if name in hooks._GLOBAL_HOOKS or name.startswith("_global_optimizer")
]


@pytest.mark.parametrize(("module", "name"), GLOBAL_TABLES, ids=[name for _, name in GLOBAL_TABLES])
def test_a_missing_table_of_global_hooks_counts_as_a_hook(module, name, monkeypatch):
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    assert not (hooks.has_hooks(layer) or hooks.has_step_hooks(optimizer))
    monkeypatch.delattr(module, name)
    imported = SimpleNamespace(**runpy.run_path(hooks.__file__))
    assert imported.has_hooks(layer) or imported.has_step_hooks(optimizer)


def test_an_object_without_the_known_names_may_be_hooked_but_is_not_refused():
    unknown = SimpleNamespace()
    assert hooks.has_hooks(unknown) and hooks.has_step_hooks(unknown)
    assert hooks.was_changed_in_place(unknown) and not hooks.has_own_hooks(unknown)


@pytest.mark.parametrize("memory", ["lstm", ["gru", "sums"]])
def test_training_goes_through_torch_where_the_names_are_unknown(memory, monkeypatch):
    expected = small_model(memory=memory)
    for table in "_HOOKS", "_GLOBAL_HOOKS":
        monkeypatch.setattr(hooks, table, tuple(f"{name}_of_old" for name in getattr(hooks, table)))
    model, modes = small_model(memory=memory), []
    model.policy.action_net.register_forward_hook(lambda module, *_: modes.append(module.training))
    model.predict(np.zeros(3))
    assert modes == [False]
    assert not torch.equal(weights(model.learn(1)), weights(expected))
    assert modes.count(False) == 1 + 12 and modes.count(True) == 2 * 5  # Steps; then epochs times minibatches.


def test_a_step_that_a_script_has_put_into_the_optimizers_class_is_not_skipped(monkeypatch):
    optimizer, step = small_model().policy.optimizer, torch.optim.Adam.step
    assert compiled_step(optimizer)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: step(self))
    assert compiled_step(optimizer) is None
