"""Agents learn what only memory can give them. examples/benchmarks has the long versions."""

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.envs import CueRecall, PreviousActionReward, TwoArmedBandit
from tests.scripted import REMEMBERING_KINDS

SETTINGS = {"learning_rate": 2e-3, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "gae_lambda": 0.8, "ent_coef": 0.01}


def return_after_learning(make_env, n_steps, n_episodes=200, **policy_kwargs):
    policy_kwargs |= {"lstm_hidden_size": 32, "net_arch": [32]}
    model = RecurrentPPO("MlpLstmPolicy", make_vec_env(make_env, 16), policy_kwargs=policy_kwargs, seed=0, **SETTINGS)
    return evaluate_policy(model.learn(n_steps), make_vec_env(make_env, 25, seed=1000), n_episodes)[0]


@pytest.mark.parametrize("kind", REMEMBERING_KINDS)
def test_each_kind_learns_to_recall_a_cue(kind):
    # Without memory, 200 answers score 0.5 with a standard error of 0.035.
    assert return_after_learning(lambda: CueRecall(delay=4), 10_000, memory=kind) > 0.9


def test_the_long_initialisation_learns_a_delay_that_torchs_does_not():
    def score(init):
        return return_after_learning(lambda: CueRecall(delay=50), 30_000, memory_kwargs={"init": init})

    assert score("long") > 0.9
    assert score("torch") < 0.65


def test_a_bandit_is_learnt_across_episodes_only_if_the_memory_is_kept():
    def bandit():
        return PreviousActionReward(TwoArmedBandit(trial_length=30, p_better=0.5), keep_across_episodes=True)

    def score(reset_memory):
        return return_after_learning(bandit, 28_000, n_episodes=4_500, reset_memory=reset_memory)

    # Knowing only the previous pull, the best is to stay after a win and switch after a loss. That is on the paying arm
    # two thirds of the time, and earns 1/3 a pull. Remembering a win for the whole trial earns nearly 1/2.
    assert score(reset_memory=False) > 0.39
    assert score(reset_memory=True) < 0.38
