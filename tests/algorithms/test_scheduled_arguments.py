import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.utils import LinearSchedule

from sb3_recurrent import StepSchedule
from tests.toy_tasks import AnyActionRecall, Recall, many, reloaded, score, tiny_model

BOX = spaces.Box(-1, 1, (1,))
SCHEDULES = {
    "action_std": StepSchedule(0.6, decrement=0.2, every=0.5, floor=0.1),
    "ent_coef": LinearSchedule(0.04, 0.0, 1.0),
    "critic_learning_rate": "lin_0.008",
}


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))


def logged(model, n_steps, **kwargs):
    """Each update's figures, by key."""
    writer = Rows()
    model.set_logger(Logger(None, [writer]))
    model.learn(n_steps, **kwargs).logger.dump()
    rows = [row for row in writer.rows if "train/loss" in row]
    return {key.removeprefix("train/"): [row[key] for row in rows] for key in rows[0] if key.startswith("train/")}


def test_each_schedule_is_logged():
    log = logged(tiny_model(AnyActionRecall(BOX), **SCHEDULES), 64)
    assert log["ent_coef"] == pytest.approx([0.03, 0.02, 0.01, 0])
    assert log["critic_learning_rate"] == pytest.approx([0.006, 0.004, 0.002, 0])
    # A rollout has the deviation that was due at its start.
    assert log["std"] == pytest.approx([0.6, 0.6, 0.4, 0.4])


@pytest.mark.parametrize("allow_code", [True, False])
def test_a_resumed_run_takes_up_the_schedules_where_they_were(allow_code):
    model = tiny_model(AnyActionRecall(BOX), **SCHEDULES)
    model.learn(64, callback=lambda *_: model.num_timesteps <= 32)
    model.num_timesteps = 32  # The step at which it was stopped was never learnt from.
    log = logged(reloaded(model, AnyActionRecall(BOX), allow_code=allow_code), 32, reset_num_timesteps=False)
    assert log["ent_coef"] == pytest.approx([0.01, 0])
    assert log["critic_learning_rate"] == pytest.approx([0.002, 0])
    assert log["std"] == pytest.approx([0.4, 0.4])


def test_the_critics_rate_stays_the_critics_when_a_script_adds_a_group():
    model = tiny_model(AnyActionRecall(BOX), learning_rate=0.01, critic_learning_rate=0)
    policy = model.policy
    policy.action_net = torch.nn.Linear(policy.action_net.in_features, 1)
    policy.optimizer.add_param_group({"params": list(policy.action_net.parameters())})
    actor, critic = policy.action_net.weight.clone(), policy.value_net.weight.clone()
    model.learn(1)
    assert torch.equal(policy.value_net.weight, critic) and not torch.equal(policy.action_net.weight, actor)


def test_a_fixed_deviation_is_that_of_the_actions_and_is_not_trained():
    model = tiny_model(AnyActionRecall(BOX), action_std=0.05, n_steps=500).learn(1)
    assert model.rollout_buffer.actions.std() == pytest.approx(0.05, rel=0.15)
    assert model.logger.name_to_value["train/std"] == pytest.approx(0.05)


def test_a_rollout_is_replayed_with_the_deviation_that_it_was_collected_with():
    log = logged(tiny_model(AnyActionRecall(BOX), learning_rate=0, action_std=LinearSchedule(1.0, 0.1, 1.0)), 48)
    assert log["approx_kl"] == pytest.approx([0, 0, 0], abs=1e-9)


def test_learns_as_the_deviation_falls():
    model = tiny_model(many(lambda: AnyActionRecall(BOX)), action_std=LinearSchedule(0.8, 0.1, 1.0)).learn(2000)
    assert score(model, AnyActionRecall(BOX), deterministic=False) > 0.85


def test_the_entropy_schedule_steers_the_policy():
    log = logged(tiny_model(many(Recall), ent_coef=lambda remaining: 10 if remaining > 0.6 else 0), 2560)
    assert -log["entropy_loss"][6] == pytest.approx(np.log(2), abs=0.02)
    assert -log["entropy_loss"][-1] < 0.5


@pytest.mark.parametrize("critic_memory", ["separate", "none"])
@pytest.mark.parametrize(("actor_rate", "critic_rate"), [(0.01, 0), (0, 0.01)])
def test_each_rate_moves_its_own_weights(actor_rate, critic_rate, critic_memory):
    policy_kwargs = {"critic_memory": critic_memory, "net_arch": [8]}
    model = tiny_model(Recall(), policy_kwargs=policy_kwargs, learning_rate=actor_rate, critic_learning_rate=critic_rate)
    model = reloaded(model, Recall())
    before = {name: weight.clone() for name, weight in model.policy.named_parameters()}
    for name, weight in model.learn(32).policy.named_parameters():
        rate = critic_rate if "critic" in name or "value_net" in name else actor_rate
        assert torch.equal(weight, before[name]) == (rate == 0), name


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (spaces.Discrete(2), {"action_std": 0.5}, "`action_std` is for continuous actions"),
        (BOX, {"action_std": 0.5, "use_sde": True}, "without gSDE"),
        (BOX, {"action_std": 0}, "`action_std` must be greater than 0"),
        (BOX, {"action_std": "lin_0.5"}, "`action_std` must stay above 0"),
        (BOX, {"critic_learning_rate": -1}, "`critic_learning_rate` must be at least 0"),
    ],
)
def test_bad_arguments_are_refused_before_training(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(AnyActionRecall(space), **kwargs)


@pytest.mark.parametrize(("name", "value"), [("ent_coef", np.nan), ("critic_learning_rate", -1)])
def test_a_schedule_that_goes_wrong_is_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        tiny_model(Recall(), **{name: lambda remaining: value}).learn(1)
