import csv
import inspect

import numpy as np
import pytest
import sb3_contrib
import torch
from stable_baselines3.common.logger import configure

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.algorithms.losses import approximate_kl, clipped_surrogate
from tests.scripted import (
    ACTION_SPACES,
    KINDS,
    collected,
    evaluated_as_in_training,
    scripted_envs,
    sharpened,
    small_model,
    weights,
)

FIGURES = ["loss", "policy_gradient_loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction", "explained_variance"]


def test_clipped_surrogate_stops_gains_but_not_losses():
    ratio, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2.0, -1.0, -1.0])
    assert clipped_surrogate(ratio.log(), advantages, 0.2).item() == pytest.approx((1.2 * 2 + 0.5 * 2 - 1.5 - 0.8) / 4)


def test_approximate_kl():
    assert approximate_kl(torch.tensor([2.0, 1.0]).log()).item() == pytest.approx((2 - 1 - np.log(2)) / 2)


def test_the_arguments_are_sb3_contribs_and_new_ones_are_keyword_only():
    ours, theirs = (list(inspect.signature(cls).parameters.values()) for cls in (RecurrentPPO, sb3_contrib.RecurrentPPO))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    assert all(p.kind is p.KEYWORD_ONLY for p in ours[len(theirs) :])


@pytest.mark.parametrize(
    ("actions", "options", "settings"),
    [
        ("discrete", {"n_lstm_layers": 2}, {"ent_coef": 0.1}),
        ("box", {"shared_lstm": True, "enable_critic_lstm": False}, {"clip_range_vf": 0.02, "ent_coef": 0.1}),
        ("box", {"enable_critic_lstm": False}, {"use_sde": True, "normalize_advantage": False, "ent_coef": 0.1}),
    ],
)
def test_one_loss_and_gradient_equal_sb3_contribs(actions, options, settings):
    space = ACTION_SPACES[actions] if actions == "box" else type(ACTION_SPACES[actions])(3)
    arguments = {"n_steps": 12, "batch_size": 36, "n_epochs": 1, "learning_rate": 0, "seed": 0, "device": "cpu", **settings}
    arguments["policy_kwargs"] = {"lstm_hidden_size": 8, **options}
    ours = collected(sharpened(RecurrentPPO("MlpLstmPolicy", scripted_envs(action_space=space), **arguments)), n_rollouts=1)
    peer = sb3_contrib.RecurrentPPO("MlpLstmPolicy", scripted_envs(action_space=space), **arguments)
    peer.set_logger(configure(None, []))
    for name in "observations", "actions", "episode_starts", "values", "log_probs", "advantages", "returns":
        getattr(peer.rollout_buffer, name)[:] = getattr(ours.rollout_buffer, name)
    peer.rollout_buffer.full = True
    for name, records in zip(("pi", "vf"), 2 * ours.rollout_buffer._states.records, strict=False):
        for part, stored in zip(("hidden", "cell"), records, strict=True):
            getattr(peer.rollout_buffer, f"{part}_states_{name}")[:] = stored.unflatten(1, (12, 3)).transpose(0, 1).numpy()
    with torch.no_grad():  # Away from the collecting weights, so that some steps are clipped and some are not.
        for weight in ours.policy.parameters():
            weight.add_((0.03 if settings.get("use_sde") else 0.1) * torch.randn_like(weight))
    own = dict(ours.policy.named_parameters())
    peer.policy.load_state_dict(own)

    ours.train()
    with pytest.MonkeyPatch.context() as patch:  # The peer would cut the rollout at a random step, and the gradient with it.
        patch.setattr(np.random, "randint", lambda _: 0)
        peer.train()
    assert 0 < ours.logger.name_to_value["train/clip_fraction"] < 1
    for key in FIGURES:
        assert ours.logger.name_to_value[f"train/{key}"] == pytest.approx(
            peer.logger.name_to_value[f"train/{key}"], abs=1e-5
        ), key
    assert peer.logger.name_to_value.keys() <= ours.logger.name_to_value.keys()
    for name, weight in peer.policy.named_parameters():
        torch.testing.assert_close(own[name].grad, weight.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("memory", KINDS)
def test_the_same_seed_gives_the_same_weights(memory, device):
    first, again, other = (weights(small_model(memory=memory, seed=seed, device=device).learn(72)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_two_threads_learn_what_one_does(set_threads):
    def learnt(n_threads):
        set_threads(n_threads)
        model = small_model(policy_kwargs={"ortho_init": False, "memory_kwargs": {"hidden_size": 192}}).learn(72)
        assert torch.get_num_threads() == n_threads
        return weights(model)

    assert torch.equal(learnt(1), learnt(2))


def test_a_minibatch_of_one_step_trains():
    model = small_model(scripted_envs([[9]]), n_steps=65, batch_size=64)
    before = weights(model)
    assert weights(model.learn(130)).isfinite().all() and not torch.equal(weights(model), before)


def test_target_kl_stops_the_update_before_the_offending_step():
    model = sharpened(small_model(learning_rate=0.1, n_epochs=10, target_kl=1e-6)).learn(1)
    assert model._n_updates == 1
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {1}


def test_every_minibatch_takes_a_step():
    model = small_model(n_epochs=3, batch_size=8).learn(1)
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {3 * 5}  # 36 steps make 5 batches.


def test_schedules_and_logs(tmp_path):
    model = small_model(learning_rate=lambda left: 0.01 * left, clip_range="lin_0.4", clip_range_vf=0.3)
    model.set_logger(configure(str(tmp_path), ["csv", "tensorboard"]))
    model.learn(4 * 36 - 10, progress_bar=True)
    with open(tmp_path / "progress.csv") as file:
        row = list(csv.DictReader(file))[1]
    left = 1 - 36 / 134
    assert [float(row[f"train/{key}"]) for key in ("learning_rate", "clip_range", "clip_range_vf")] == pytest.approx(
        [0.01 * left, 0.4 * left, 0.3]
    )
    assert model.policy.optimizer.param_groups[0]["lr"] == 0, "the last rollout overshoots, but no schedule goes negative"
    assert b"train/value_loss" in next(tmp_path.glob("events.*")).read_bytes()


def test_refresh_states_changes_later_epochs_only():
    def learnt(**kwargs):
        return weights(small_model(learning_rate=0.05, sequence_length=2, **kwargs).learn(1))

    assert torch.equal(learnt(n_epochs=1, refresh_states=True), learnt(n_epochs=1))
    assert not torch.equal(learnt(n_epochs=2, refresh_states=True), learnt(n_epochs=2))


@pytest.mark.parametrize(
    ("critic", "is_trained"), [("shared", True), ("detached", False), ("separate", False), ("none", False)]
)
def test_the_value_loss_trains_the_actors_memory_only_when_it_is_shared(critic, is_trained):
    model = collected(small_model(critic=critic))
    evaluated_as_in_training(model, next(model.rollout_buffer.minibatches())).values.sum().backward()
    gradient = model.policy.lstm_actor.weight_hh_l0.grad
    assert (gradient is not None and gradient.any()) == is_trained
