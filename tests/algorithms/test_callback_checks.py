"""What `learn` says about its callbacks."""

import re
import warnings

import pytest
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import CallbackList, CheckpointCallback, EveryNTimesteps
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent import EvalCallback, RecurrentPPO
from tests.scripted import EachStep, Scripted, scripted_envs, small_model


def said_at_the_start(callback):
    """The budget is two rollouts: 24 calls, of three environments each."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        small_model().learn(37, [callback, EachStep(lambda _: False)])
    return " ".join(str(it.message) for it in caught)


@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (lambda save: save(24), "^$"),
        (lambda save: save(30), "`save_freq=30` never.* 72 steps.*`save_freq=10`, which is once in 30 steps"),
        (lambda save: CallbackList([save(9000)]), "`save_freq=2`"),
        (lambda save: EveryNTimesteps(72, save(1)), "^$"),
        (lambda save: EveryNTimesteps(73, save(1)), "`n_steps=73` never.*`n_steps=6`"),
        (lambda save: EveryNTimesteps(30, save(30)), "there are 2. Use `save_freq=1`"),
        (lambda save: EveryNTimesteps(73, EachStep(print)), "^$"),
        (lambda save: callbacks.EvalCallback(Monitor(Scripted()), eval_freq=60), "`eval_freq=20`"),
        (lambda save: EvalCallback(Monitor(Scripted()), save(3), eval_freq=12, verbose=0), "`save_freq=3` never"),
        (lambda save: EvalCallback(Monitor(Scripted()), eval_freq=0), "^$"),
    ],
)
def test_a_callback_that_never_comes_due_is_given_the_number_to_use(build, pattern, tmp_path):
    assert re.search(pattern, said_at_the_start(build(lambda period: CheckpointCallback(period, str(tmp_path)))))


def test_evaluating_in_the_training_environment_is_advised_against():
    env = Monitor(Scripted())
    with pytest.warns(UserWarning, match="environment of its own"):
        small_model(env).learn(1, EvalCallback(env, eval_freq=12, verbose=0))


def test_autos_schedules_can_be_logged_as_hyperparameters(tmp_path):
    class LogSettings(EachStep):
        def _on_training_start(self):
            settings = HParam({"learning rate": self.model.learning_rate, "gamma": self.model.gamma}, {"train/loss": 0})
            self.logger.record("hparams", settings, exclude=("stdout", "log", "json", "csv"))

    RecurrentPPO.auto(Scripted(), n_steps=8, tensorboard_log=str(tmp_path)).learn(8, LogSettings(lambda _: True))
    assert b"DecaySchedule(start=0.006" in next(tmp_path.rglob("events*")).read_bytes()


def test_sb3s_evaluation_without_the_normalizer_is_refused_before_training():
    model = small_model(VecNormalize(scripted_envs()))
    with pytest.raises(ValueError, match="from sb3_recurrent import EvalCallback"):
        model.learn(100, callbacks.EvalCallback(scripted_envs(), eval_freq=30))
    assert model.num_timesteps == 0
