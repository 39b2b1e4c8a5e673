import copy

import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

from tests.scripted import scripted_envs, small_model, weights
from tests.toy_tasks import reloaded

ROLLOUT = 36


def averaging(span=2, **settings):
    return small_model(average_weights=span, learning_rate=0.01, n_epochs=1, **settings)


class Watcher(BaseCallback):
    """Notes the weights before each rollout and at the end."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.seen, self.stop_at = [], stop_at

    def _on_step(self):
        return self.num_timesteps != self.stop_at

    def _on_rollout_start(self):
        self.seen.append(weights(self.model))

    _on_training_end = _on_rollout_start


@pytest.mark.parametrize("n_updates", [3, 5, 26])
def test_training_is_unchanged_and_ends_with_the_running_mean(n_updates):
    plain, averaged = Watcher(), Watcher()
    averaging(span=0).learn(n_updates * ROLLOUT, plain)
    model = averaging(span=3).learn(n_updates * ROLLOUT, averaged)
    assert torch.equal(torch.stack(averaged.seen[:-1]), torch.stack(plain.seen[:-1]))

    # Half of all updates up to a span of 2, and then an eighth of them up to the given 3.
    mean, spans = plain.seen[2], [3 / 2, *[2] * 13, *(n / 8 for n in range(17, 24)), 3, 3, 3]
    for latest, span in zip(plain.seen[3:], spans, strict=False):
        mean = mean + (latest - mean) / span
    torch.testing.assert_close(weights(model), mean)
    assert torch.equal(averaged.seen[-1], weights(model)) and not torch.allclose(mean, plain.seen[-1])


@pytest.mark.parametrize("normalize_value", [False, True])
def test_calls_and_saves_in_between_change_nothing(normalize_value):
    model = averaging(normalize_value=normalize_value).learn(10 * ROLLOUT)
    loaded = reloaded(model, model.get_env(), force_reset=False)
    assert torch.equal(weights(loaded), weights(model))
    for _ in range(2):
        loaded.learn(ROLLOUT, reset_num_timesteps=False)
    assert torch.equal(weights(loaded), weights(averaging(normalize_value=normalize_value).learn(12 * ROLLOUT)))


def test_a_callback_that_stops_training_keeps_the_weights_that_it_saw():
    watcher = Watcher(stop_at=12 * ROLLOUT)
    assert torch.equal(weights(averaging().learn(20 * ROLLOUT, watcher)), watcher.seen[-2])


@pytest.mark.parametrize("is_in_update", [False, True])
def test_ctrl_c_leaves_the_mean(monkeypatch, is_in_update):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = averaging().learn(11 * ROLLOUT)
    monkeypatch.setattr(model, "_log_update" if is_in_update else "_diagnose", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(5 * ROLLOUT, reset_num_timesteps=False)
    assert torch.equal(weights(model), weights(averaging().learn((11 + is_in_update) * ROLLOUT)))


@pytest.mark.parametrize("way", ["load", "set_env"])
def test_the_mean_keeps_nothing_from_another_environment(way):
    model, watcher = averaging(span=8).learn(32 * ROLLOUT), Watcher()
    if way == "load":
        model = reloaded(model, scripted_envs())
    else:
        model.set_env(scripted_envs())
    model.learn(3 * ROLLOUT, watcher)
    mean, third = weights(model), Watcher()
    model.learn(ROLLOUT, third)
    torch.testing.assert_close(mean, (watcher.seen[2] + 2 * third.seen[0]) / 3)  # A span of half of three updates.


def test_a_model_that_is_made_young_forgets_its_mean():
    model, watcher = averaging().learn(16 * ROLLOUT), Watcher()
    model.age = 0
    left = weights(model.learn(ROLLOUT))
    model.learn(ROLLOUT, watcher)
    assert torch.equal(left, watcher.seen[0])


def test_a_learn_without_steps_keeps_the_mean():
    model = averaging().learn(12 * ROLLOUT)
    mean = weights(model)
    assert torch.equal(weights(model.learn(0)), mean)


def test_assigned_and_frozen_weights_stay():
    model = averaging().learn(12 * ROLLOUT)
    frozen = model.policy.value_net.weight.requires_grad_(False).clone()
    model.policy.action_net.weight.detach().fill_(0.25)
    model.learning_rate = 0
    model.learn(ROLLOUT)
    assert torch.equal(model.policy.value_net.weight, frozen) and (model.policy.action_net.weight == 0.25).all()


def test_weights_that_a_callback_assigns_are_not_mixed_with_earlier_ones():
    class Assign(Watcher):
        def _on_rollout_end(self):
            self.model.policy.action_net.weight.detach().fill_(0.25)

    model = averaging().learn(12 * ROLLOUT)
    model.learning_rate = 0
    assert (model.learn(ROLLOUT, Assign()).policy.action_net.weight == 0.25).all()


def test_without_the_option_a_loaded_model_goes_on_from_the_mean():
    model, watcher = averaging().learn(12 * ROLLOUT), Watcher()
    reloaded(model, scripted_envs(), average_weights=0).learn(ROLLOUT, watcher)
    assert torch.equal(watcher.seen[0], weights(model))


def test_a_damaged_average_is_named():
    model = averaging().learn(ROLLOUT)
    parameters = copy.deepcopy(model.get_parameters())
    parameters["policy.optimizer"]["weight_average"]["action_net.weight"] = torch.zeros(1)
    with pytest.raises(ValueError, match="average of the weights is damaged"):
        model.set_parameters(parameters)
