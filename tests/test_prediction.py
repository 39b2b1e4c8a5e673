import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.scripted import ACTION_SPACES, KINDS, OBSERVATION_SPACES, Scripted, collected, scripted_envs, sharpened, small_model

OBS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


@pytest.fixture
def model():
    return small_model()


@pytest.mark.parametrize("reset_memory", [True, False])
@pytest.mark.parametrize("memory", KINDS)
def test_predict_carries_the_state_that_collection_did(memory, reset_memory, device):
    model = collected(
        sharpened(small_model(memory=memory, policy_kwargs={"reset_memory": reset_memory}, device=device)), n_rollouts=1
    )
    state = None
    for obs, starts in zip(model.rollout_buffer.observations, model.rollout_buffer.episode_starts, strict=True):
        _, state = model.predict(obs, state, starts)
    for ours, collections in zip(state, model._last_lstm_states.pi, strict=True):
        np.testing.assert_allclose(ours, collections.cpu(), atol=1e-5)


@pytest.mark.parametrize(("reset_memory", "is_cleared"), [(True, True), (False, False)])
def test_one_episode_start_serves_all_environments(reset_memory, is_cleared):
    model = small_model(policy_kwargs={"reset_memory": reset_memory})
    _, fresh = model.predict(OBS)
    assert [part.shape for part in fresh] == [(1, 4, 8)] * 2
    for start in True, [True], np.ones(1), torch.ones(4):
        assert np.array_equal(model.predict(OBS, fresh, start)[1], fresh) == is_cleared


@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_one_observation_and_a_batch_agree(observations):
    space = OBSERVATION_SPACES[observations]
    model = small_model(scripted_envs(observation_space=space))
    batch = scripted_envs(observation_space=space).reset()
    second = {key: part[1] for key, part in batch.items()} if isinstance(batch, dict) else batch[1]
    np.testing.assert_allclose(model.predict(second)[1][0][:, 0], model.predict(batch)[1][0][:, 1], atol=1e-6)


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_actions_come_in_the_spaces_shape_and_range(actions):
    space = ACTION_SPACES[actions]
    model = small_model(Scripted(action_space=space))
    assert space.contains(model.predict(OBS[0])[0])
    assert model.predict(OBS)[0].shape == (4, *space.shape)


def test_discrete_actions_use_the_whole_range_from_its_start(model):
    assert set(model.predict(np.zeros((200, 3)))[0]) == {-1, 0, 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((OBS, (np.zeros((1, 1, 8)),) * 2), r"\(1, 1, 8\).*4 environment\(s\) need \[\(1, 4, 8\)"),
        ((OBS, (np.zeros((1, 4, 8)),)), "`state` has the shapes"),
        ((OBS, True), "`state` must be None or the tuple"),
        ((OBS, (np.full((1, 4, 8), np.nan),) * 2), "state holds NaN"),
        ((OBS, None, [True, False]), "one for each of 4"),
        (((OBS[0], {}),), r"`\(obs, info\)` pair"),
        ((OBS[:, :2],), r"shape \(4, 2\), but the model takes \(3,\)"),
        ((OBS * [1, np.nan, 1],), r"environment 0, observation\[1\] is nan"),
        (({"x": OBS},), "must be numbers"),
        ((None,), "must be numbers"),
    ],
)
def test_bad_input_is_explained(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(*arguments)


def test_bad_dict_observations_are_explained():
    model = small_model(Scripted(observation_space=spaces.Dict({"a": spaces.Discrete(2), "b": spaces.Discrete(2)})))
    for obs, message in (
        ({"a": 0}, r"lacks \['b'\]"),
        ({"a": [0, 1], "b": 0}, "different numbers"),
        ({"a": 0, "b": 2}, r"\['b'\] is 2"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(obs)


def test_a_policy_whose_head_gives_nan_does_not_act(model):
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        model.predict(OBS, deterministic=True)


def test_inputs_are_not_changed_and_may_be_read_only_or_reversed(model):
    obs, (_, state) = OBS[::-1], model.predict(OBS)
    obs.flags.writeable = False
    before = [part.copy() for part in state]
    np.testing.assert_equal(model.predict(obs, state, True)[1], model.predict(obs.tolist())[1])
    np.testing.assert_equal(list(state), before)


def test_a_loop_that_drops_the_state_gets_one_warning(model):
    with pytest.warns(UserWarning, match=r"action, state = model\.predict") as caught:
        for _ in range(50):
            _, _ = model.predict(OBS)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_correct_loops_get_no_warning(model):
    for _ in range(10):  # Short episodes that each begin with no state.
        model.predict(OBS, model.predict(OBS)[1])
    states = [None] * 20  # Many agents, each with its own.
    for _ in range(2):
        states = [model.predict(OBS, state)[1] for state in states]
    for _ in range(10):
        model.predict(OBS, episode_start=True)


def test_stochastic_predict_uses_the_learnt_gsde_noise():
    model = small_model(scripted_envs(action_space=spaces.Box(-1, 1, (8,))), use_sde=True)
    model.policy.log_std.data.fill_(-8)
    sampled, likeliest = (model.learn(1 - mode).predict(np.ones(3), deterministic=mode)[0] for mode in (0, 1))
    assert 0 < np.abs(sampled - likeliest).max() < 1e-2
