from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.backends import cudnn

from sb3_recurrent import probe_memory, torch_modes, trace
from sb3_recurrent.torch_modes import evaluation_mode, without_tf32
from tests.algorithms.test_sac import small_sac
from tests.scripted import Scripted, small_model

GPU = torch.device("cuda")


@pytest.mark.parametrize("is_training", [True, False])
def test_each_module_gets_its_own_mode_back_even_after_an_error(is_training):
    policy = small_model().policy.train(is_training)
    policy.actor_memory.train(not is_training)
    before, inside = [module.training for module in policy.modules()], []
    with pytest.raises(KeyboardInterrupt), evaluation_mode(policy):
        inside += [module.training for module in policy.modules()]
        raise KeyboardInterrupt
    assert set(inside) == {False}
    assert [module.training for module in policy.modules()] == before


@pytest.mark.parametrize("is_allowed", [True, False])
def test_tf32_is_off_until_the_last_of_overlapping_blocks_ends(is_allowed, monkeypatch):
    monkeypatch.setattr(cudnn, "allow_tf32", is_allowed)
    with without_tf32(torch.device("cpu")):
        assert cudnn.allow_tf32 == is_allowed
    first, second = without_tf32(GPU), without_tf32(GPU)
    first.__enter__()
    with pytest.raises(KeyboardInterrupt), second:
        first.__exit__(None, None, None)  # As another thread would.
        assert not cudnn.allow_tf32
        raise KeyboardInterrupt
    assert cudnn.allow_tf32 == is_allowed


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no such switch")
def test_tf32_is_off_if_the_program_has_set_torchs_newer_switches(monkeypatch):
    monkeypatch.setattr(cudnn, "allow_tf32", True)  # Undoing this also resets the newer switches.
    cudnn.conv.fp32_precision = "ieee"
    with without_tf32(GPU):
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "ieee")
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")


def test_on_a_gpu_no_pass_forwards_or_backwards_has_tf32(monkeypatch):
    """The CPU stands in for a GPU, by being given the switch too."""
    monkeypatch.setattr(torch_modes, "nullcontext", lambda: without_tf32(GPU))
    monkeypatch.setattr(torch_modes, "cudnn", switches := SimpleNamespace(allow_tf32=True))
    model, forwards, backwards = small_model(), [], []
    model.policy.lstm_actor.register_forward_hook(lambda *_: forwards.append(switches.allow_tf32))
    model.policy.lstm_actor.weight_hh_l0.register_hook(lambda _: backwards.append(switches.allow_tf32))
    model.learn(1).train()
    model.pretrain([(np.zeros((2, 3)), [0, 1])] * 2, n_epochs=1)
    model.predict(np.zeros(3))
    trace(model, Scripted())
    probe_memory(model, Scripted(), horizons=[1], n_episodes=2)
    sac = small_sac()
    sac.policy.action_net.register_forward_hook(lambda *_: forwards.append(switches.allow_tf32))
    sac.learn(48).train(1, 16)
    assert set(forwards) == set(backwards) == {False} and switches.allow_tf32
