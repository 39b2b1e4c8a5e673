"""Algorithm subclasses that were written for sb3-contrib."""

import io

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces

from sb3_recurrent import RecurrentPPO, RecurrentRolloutBuffer
from tests.scripted import VECTOR, collected, scripted_envs, small_model, weights


class CopiedTrain(RecurrentPPO):
    train = sb3_contrib.RecurrentPPO.train


class CopiedWhole(CopiedTrain):
    collect_rollouts = sb3_contrib.RecurrentPPO.collect_rollouts
    _setup_model = sb3_contrib.RecurrentPPO._setup_model


@pytest.mark.parametrize("space", [VECTOR, spaces.Dict(a=VECTOR, b=spaces.Discrete(3))])
def test_a_copy_of_sb3_contribs_train_learns_what_ours_does(space):
    def learnt(algorithm):
        env = scripted_envs(observation_space=space)
        options = {"optimizer_class": torch.optim.SGD}
        return weights(small_model(env, policy_kwargs=options, algorithm=algorithm, batch_size=36, learning_rate=0.1).learn(1))

    torch.testing.assert_close(learnt(CopiedTrain), learnt(RecurrentPPO))


def test_copies_of_all_its_methods_learn_what_sb3_contrib_does(monkeypatch, tmp_path):
    def build(algorithm):
        env = scripted_envs(action_space=spaces.Discrete(3))
        model = small_model(env, policy_kwargs={"optimizer_class": torch.optim.SGD}, algorithm=algorithm, batch_size=36)
        model.policy.register_forward_pre_hook(lambda _, inputs: (*inputs, True))  # The likeliest actions.
        return model

    ours, peer = build(CopiedWhole), build(sb3_contrib.RecurrentPPO)
    ours.policy.load_state_dict(peer.policy.state_dict())
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)  # The peer would cut the rollout at a random step.
    own = ours.learn(72).policy.state_dict(keep_vars=True)
    for name, weight in peer.learn(72).policy.named_parameters():
        torch.testing.assert_close(own[name].grad, weight.grad, atol=1e-5, rtol=1e-3)
    ours.save(tmp_path / "model")
    assert torch.equal(weights(CopiedWhole.load(tmp_path / "model", device="cpu")), weights(ours))


def test_the_stored_states_have_sb3_contribs_names():
    model = collected(small_model(), n_rollouts=1)
    buffer, state = model.rollout_buffer, model.predict(model.rollout_buffer.observations[0])[1]
    assert buffer.hidden_states_vf.shape == buffer.cell_states_vf.shape == (12, 1, 3, 8)
    np.testing.assert_allclose(
        [buffer.hidden_states_pi[1, :, :2], buffer.cell_states_pi[1, :, :2]], np.array(state)[:, :, :2], atol=1e-6
    )


def test_an_unrelated_update_with_arguments_is_refused():
    class Scored(RecurrentPPO):
        def update(self, score):
            self.score = score

    with pytest.raises(TypeError, match="another name"):
        small_model(algorithm=Scored).learn(1)


def test_an_update_that_trains_nothing_is_pointed_out():
    class Plotting(RecurrentPPO):
        def update(self):
            self.n_plots = 1

    with pytest.warns(UserWarning, match=r"Plotting\.update took no minibatch"):
        small_model(algorithm=Plotting).learn(1)


@pytest.mark.filterwarnings("ignore:.*took no minibatch")
def test_an_update_may_skip_a_rollout():
    class Patient(RecurrentPPO):
        def update(self):
            if self.num_timesteps > 36:
                super().update()

    assert small_model(algorithm=Patient).learn(72)._n_updates == 2


def test_get_serves_padded_rows_with_a_mask():
    buffer = small_model().learn(1).rollout_buffer
    (batch,) = buffer.get()
    assert len(batch.mask) > batch.mask.sum() == 36
    assert batch.episode_starts.sum() == buffer.episode_starts.sum() > 0
    assert sorted(batch.returns[batch.mask == 1].tolist()) == sorted(buffer.returns.ravel().tolist())


def test_a_buffers_own_get_is_not_passed_over_in_silence():
    class Reversed(RecurrentRolloutBuffer):
        def get(self, batch_size=None):
            return reversed(list(super().get(batch_size)))

    assert small_model(algorithm=CopiedTrain, rollout_buffer_class=Reversed).learn(1)._n_updates == 2
    with pytest.raises(TypeError, match="Override `minibatches`"):
        small_model(rollout_buffer_class=Reversed).learn(1)


def test_a_users_attribute_called_learner_is_saved_but_stops_training():
    model, file = small_model(), io.BytesIO()
    model.learner = "student"
    model.save(file)
    assert RecurrentPPO.load(file).learner == "student"
    with pytest.raises(TypeError, match="needs the attribute `learner`"):
        model.learn(1)
    del model.learner
    assert model.learn(1)._n_updates == 2
