"""An algorithm written with public names alone: examples/custom_algorithm.py."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import RecurrentA2C, RecurrentPPO, evaluate_policy
from tests.scripted import collected, small_model, weights

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_algorithm.py"


@pytest.fixture(scope="module")
def penalty_ppo():
    return runpy.run_path(str(EXAMPLE))["PenaltyPPO"]


def test_the_example_uses_no_private_name():
    assert not re.findall(r"\._[a-z]|from sb3_recurrent\.", EXAMPLE.read_text())


def test_the_example_learns_to_remember_and_is_saved_whole(penalty_ppo, tmp_path):
    env = make_vec_env("CueRecall-v0", n_envs=8, env_kwargs={"delay": 5})
    model = penalty_ppo("MlpLstmPolicy", env, kl_coef=0.5, policy_kwargs={"lstm_hidden_size": 32}, seed=0).learn(12_000)
    model.save(tmp_path / "agent")
    loaded = penalty_ppo.load(tmp_path / "agent", env)
    assert evaluate_policy(loaded, env, 100)[0] > 0.9  # Chance is 0.5.
    assert (loaded.kl_coef, loaded.learner is model.learner) == (0.5, False)


def test_epochs_serve_every_step_in_each_epoch_and_are_counted():
    model = collected(small_model())
    served = [(epoch, len(batch.actions)) for epoch, batch in model.learner.epochs(2, batch_size=20)]
    assert served == [(0, 20), (0, 16), (1, 20), (1, 16)] and model._n_updates == 2


@pytest.mark.parametrize(("skip_if", "moves"), [(None, True), (0.0, True), (1e-3, False)])
def test_a_step_with_another_optimizer(skip_if, moves):
    model = small_model(max_grad_norm=0.5)
    bias, before = model.policy.value_net.bias, weights(model)
    condition = None if skip_if is None else torch.tensor(skip_if)
    assert model.learner.step(3 * bias.sum(), condition, optimizer=torch.optim.SGD([bias], lr=0.1)) == moves
    # The gradient of 3 is clipped to 0.5, and the rate is 0.1.
    assert (weights(model) - before).sum().item() == pytest.approx(-0.05 * moves, abs=1e-6)


@pytest.mark.parametrize(("batch_size", "refresh_states", "n_gathered"), [(36, False, 1), (None, True, 3), (35, False, 6)])
def test_only_a_batch_that_cannot_change_is_served_again(batch_size, refresh_states, n_gathered):
    model = collected(small_model(refresh_states=refresh_states))  # 3 environments, 12 steps.
    batches = [batch for _, batch in model.learner.epochs(3, batch_size)]
    assert len(set(map(id, batches))) == n_gathered
    assert sum(len(batch.returns) for batch in batches) == 3 * 36


def test_a_whole_batch_that_was_changed_in_place_is_gathered_again():
    model = collected(small_model())
    for _, batch in model.learner.epochs(3, None):
        assert batch.observations.abs().max() <= 1
        batch.observations.add_(10)  # As an extractor may, to augment them.


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentA2C])
def test_a_policy_that_is_all_frozen_is_refused(algorithm):
    model = small_model(algorithm=algorithm)
    model.policy.requires_grad_(False)
    with pytest.raises(ValueError, match="nothing to train"):
        model.learn(1)
