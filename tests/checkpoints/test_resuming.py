import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_recurrent import RecurrentPPO, StepSchedule
from sb3_recurrent.envs import CueRecall
from tests.checkpoints.helpers import CHOICE, IMAGE, TORQUE, assert_same_parameters, make_env, make_model, play, saved
from tests.scripted import small_auto


class DropoutExtractor(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.flatten = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))


class StopAfterUpdate(BaseCallback):
    """Saves between two rollouts and ends the run there, as a kill would."""

    def __init__(self, timesteps):
        super().__init__()
        self.timesteps = timesteps

    def _on_rollout_start(self):
        if self.model.num_timesteps == self.timesteps:
            self.file = saved(self.model)
            raise KeyboardInterrupt

    def _on_step(self):
        return True


class Recorder(BaseCallback):
    def __init__(self, n_steps):
        super().__init__()
        self.n_steps, self.steps = n_steps, []

    def _on_step(self):
        self.steps.append(copy.deepcopy({name: self.locals[name] for name in ("obs_tensor", "episode_starts", "lstm_states")}))
        return self.n_calls < self.n_steps


class Curious(RecurrentPPO):
    bonus = 0.0

    def __init__(self, *args, bonus=0.5, **kwargs):
        self.bonus, self.visits = bonus, {}
        super().__init__(*args, **kwargs)

    def _setup_model(self):
        super()._setup_model()
        self.predictor, self.temperature = nn.Linear(2, 2), torch.zeros(1, requires_grad=True)

    def _get_torch_save_params(self):
        return [*super()._get_torch_save_params()[0], "predictor"], ["temperature"]


SETTINGS = {
    "discrete": (CHOICE, {}),
    "unseeded": (CHOICE, {"seed": None}),
    "gsde": (TORQUE, {"use_sde": True, "sde_sample_freq": 3}),
    "dropout": (CHOICE, {"policy_kwargs": {"features_extractor_class": DropoutExtractor}}),
    "normalize_value": (CHOICE, {"normalize_value": True}),
    "critic_learning_rate": (CHOICE, {"critic_learning_rate": LinearSchedule(1e-2, 1e-3, 1.0)}),
    "shared memory": (CHOICE, {"policy_kwargs": {"critic_memory": "shared", "reset_memory": False}}),
    "sequences": (CHOICE, {"sequence_length": 3, "refresh_states": True}),
    "schedules": (
        TORQUE,
        {
            "learning_rate": lambda left: 1e-2 * left,
            "clip_range": LinearSchedule(0.2, 0.01, 1.0),
            "ent_coef": "lin_0.1",
            "action_std": StepSchedule(0.6, 0.1, 0.25, 0.1),
        },
    ),
    "VecNormalize": (TORQUE, {}),
    "auto": (spaces.Tuple([CHOICE, spaces.Box(0, 200, ())]), {"n_steps": 8, "batch_size": 8}),
}


@pytest.fixture(scope="module")
def model():
    return make_model(make_env(action_space=TORQUE)).learn(16)


@pytest.mark.parametrize("name", SETTINGS)
def test_resuming_equals_never_stopping(name):
    def fresh():
        env = make_env(action_space=SETTINGS[name][0])
        env.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        make = small_auto if name == "auto" else make_model
        return make(env=VecNormalize(env) if name == "VecNormalize" else env, **SETTINGS[name][1])

    whole, stopped, stop = fresh().learn(64), fresh(), StopAfterUpdate(32)
    with pytest.raises(KeyboardInterrupt):
        stopped.learn(64, stop)
    assert not stopped._last_episode_starts.all(), "the save must fall in mid-episode"
    resumed = RecurrentPPO.load(stop.file, stopped.env, "cpu", force_reset=False).learn(32, reset_num_timesteps=False)
    assert_same_parameters(resumed, whole)
    # The next reset of the environments must not start from their first seeds again.
    assert_same_parameters(resumed.learn(16), whole.learn(16))


def test_loading_first_and_attaching_the_environment_later():
    whole, stopped = make_model().learn(32), make_model().learn(16)
    resumed = RecurrentPPO.load(saved(stopped), device="cpu")
    with pytest.raises(ValueError, match="no environment"):
        resumed.learn(16)
    resumed.set_env(stopped.env, force_reset=False)
    assert_same_parameters(resumed.learn(16, reset_num_timesteps=False), whole)


def test_an_included_environment_goes_on_too():
    stream = saved(make_model().learn(16), include=["env"])
    resumed = RecurrentPPO.load(stream, device="cpu", force_reset=False, allow_code=True)
    assert_same_parameters(resumed.learn(16, reset_num_timesteps=False), make_model().learn(32))


@pytest.mark.parametrize("step", range(1, 8))
def test_a_save_in_mid_rollout_goes_on_in_step(step, tmp_path):
    make_model().learn(16, whole := Recorder(8))
    stopped = make_model().learn(16, [CheckpointCallback(step, str(tmp_path)), Recorder(step)])
    resumed = RecurrentPPO.load(tmp_path / f"rl_model_{2 * step}_steps", stopped.env, "cpu", force_reset=False)
    resumed.learn(16, after := Recorder(1), reset_num_timesteps=False)
    torch.testing.assert_close(after.steps[0], whole.steps[step], rtol=0, atol=0)


def test_a_save_after_an_interrupt_inside_a_step_resets(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    stopped = make_model().learn(16)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stopped.env.envs[1], "step", interrupt)
        stopped.learn(16, reset_num_timesteps=False)
    resumed = RecurrentPPO.load(saved(stopped), stopped.env, force_reset=False)
    resumed.learn(16, after := Recorder(1), reset_num_timesteps=False)
    assert after.steps[0]["episode_starts"].all()


def test_another_number_of_environments(model):
    env = make_env(action_space=TORQUE, n_envs=3)
    assert RecurrentPPO.load(saved(model), env).learn(24, reset_num_timesteps=False).num_timesteps == 16 + 24
    with pytest.raises(ValueError, match=r"2 environment.*got 3"):
        RecurrentPPO.load(saved(model), env, force_reset=False)


def test_other_spaces_are_refused(model):
    for env in make_env(IMAGE, TORQUE), make_env(action_space=CHOICE):
        with pytest.raises(ValueError, match=r"spaces do not match.*The first is the model's"):
            RecurrentPPO.load(saved(model), env)


@pytest.mark.parametrize(("env", "n_envs"), [("CueRecall-v0", 1), (CueRecall, 2)])
def test_load_gives_env_kwargs_to_an_id_or_a_function(env, n_envs):
    file = saved(RecurrentPPO.auto("CueRecall-v0", 2))
    assert RecurrentPPO.load(file, env, env_kwargs={"delay": 3}).get_env().get_attr("delay") == [3] * n_envs
    with pytest.raises(ValueError, match="`env_kwargs` needs an id or a function"):
        RecurrentPPO.load(file, CueRecall(), env_kwargs={"delay": 3})


def test_changed_arguments_take_effect(model):
    changes = {"n_steps": "4", "learning_rate": 0.125, "critic_learning_rate": 0.25, "stats_window_size": 1}
    loaded = RecurrentPPO.load(saved(model), make_env(action_space=TORQUE), normalize_value=True, action_std=0.1, **changes)
    np.testing.assert_array_equal(play(loaded), play(model))
    assert loaded.policy.log_std.tolist() == pytest.approx([math.log(0.1)] * 2)
    loaded.learn(8, reset_num_timesteps=False)
    assert (loaded.num_timesteps, loaded.ep_info_buffer.maxlen) == (24, 1)
    assert [group["lr"] for group in loaded.policy.optimizer.param_groups] == [0.125, 0.25]


@pytest.mark.parametrize("how", [lambda seed: {"seed": seed}, lambda seed: {"custom_objects": {"seed": seed}}])
def test_a_new_seed_replaces_the_saved_random_state(model, how):
    def run(seed):
        env = make_env(action_space=TORQUE)
        loaded = RecurrentPPO.load(saved(model), env, **how(seed))
        env.seed(0)
        return play(loaded.learn(16))

    assert np.array_equal(run(1), run(1))
    assert not np.array_equal(run(1), run(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_stpes": 64}, "Did you mean `n_steps`"),
        ({"custom_object": {}}, "Did you mean `custom_objects`"),
        ({"force_rest": False}, "Did you mean `force_reset`"),
        ({"monitor_wrapper": False}, "Unknown argument"),
        ({"custom_objects": ["gamma"]}, "`custom_objects` must be a dict"),
        ({"gamma": 1.5}, "`gamma` must be between"),
        ({"custom_objects": {"batch_size": 0}}, "`batch_size` must be at least 1"),
        ({"n_steps": 10**12}, "would need"),
        ({"use_sde": True}, "do not fit this policy: `log_std`"),
        ({"policy_kwargs": {"lstm_hidden_size": 4}}, "differs from the saved"),
        ({"custom_objects": {"policy_kwargs": {"lstm_hidden_size": 4}}}, "do not fit this policy"),
    ],
)
def test_bad_changes_are_refused(model, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RecurrentPPO.load(saved(model), **changes)


def test_a_refused_set_parameters_changes_nothing(model):
    other = make_model(make_env(action_space=TORQUE), policy_kwargs={"net_arch": [5]})
    before = play(other)
    with pytest.raises(ValueError, match="do not fit"):
        other.set_parameters(saved(model))
    np.testing.assert_array_equal(play(other), before)


@pytest.mark.parametrize("allow_code", [True, False])
def test_a_subclass_keeps_its_own_attributes(allow_code):
    model = make_model(algorithm=Curious, bonus=2.0).learn(16)
    model.visits[0, 1] = 3
    model.temperature.data += 4
    nn.init.constant_(model.predictor.weight, 5)
    loaded = Curious.load(saved(model), allow_code=allow_code)
    assert (type(loaded), loaded.bonus, loaded.visits, loaded.temperature.item()) == (Curious, 2.0, {(0, 1): 3}, 4)
    assert (loaded.predictor.weight == 5).all()
    assert Curious.load(saved(model), bonus=1.0).bonus == 1.0
    with pytest.raises(ValueError, match=r"predictor.*Use the class that saved them"):
        RecurrentPPO.load(saved(model))


def test_a_subclass_and_its_parent_open_each_others_files(model):
    class Renamed(RecurrentPPO):
        pass

    assert_same_parameters(RecurrentPPO.load(saved(Renamed.load(saved(model)))), model)
