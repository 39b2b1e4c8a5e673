"""`model.predict` and `Agent.act` on arrays, against `policy.predict`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_recurrent import Agent, RecurrentActorCriticPolicy, RecurrentPPO
from sb3_recurrent.fast.prediction import fastest_predict
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.memory import MEMORY_KINDS
from tests.fast.networks import LIKE_AUTO, like_auto, outcome, single_changes, unsettled_model
from tests.precision import assert_as_accurate, doubled, float64_policy
from tests.scripted import ACTION_SPACES, OBSERVATION_SPACES

OBS = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def with_kernels(monkeypatch):
    """As after training, whatever numba's cache holds."""
    monkeypatch.setattr("sb3_recurrent.fast.prediction.load_cached", load_compiled)


def is_fast(model):
    return fastest_predict(model.policy) != model.policy.predict


def assert_predicts_alike(model, observations, **kwargs):
    """Each path carries its own state. The second environment, or a lone one, starts an episode now and then."""
    assert is_fast(model)
    for deterministic in True, False:
        paths = []
        for predict in model.predict, model.policy.predict:
            torch.manual_seed(0)
            steps = [(None, None)]
            for time, obs in enumerate(observations):
                n_envs = 1 if time == 0 else steps[-1][1][0].shape[1]
                starts = (np.arange(n_envs) == min(1, n_envs - 1)) & (time % 6 == 2)
                steps.append(predict(obs, steps[-1][1], starts, deterministic, **kwargs))
            paths.append(steps[1:])
        torch.testing.assert_close(*paths, atol=2e-5, rtol=2e-5)
        assert [type(part) for part in (*paths[0][0], *paths[0][0][1])] == [
            type(part) for part in (*paths[1][0], *paths[1][0][1])
        ]


@pytest.mark.parametrize("n_envs", [1, 40])
@pytest.mark.parametrize("memory", [*MEMORY_KINDS, "auto"])
def test_every_memory_is_as_accurate_as_in_torch(memory, n_envs):
    sizes = {"hidden_size": 20, "n_layers": 2} | ({"window": 5} if memory == "transformer" else {})
    model = like_auto() if memory == "auto" else unsettled_model({"memory_kwargs": sizes}, "box", memory=memory)
    policy, exact, state, steps = model.policy, float64_policy(model.policy), None, []
    assert is_fast(model)
    for time, obs in enumerate(torch.randn(8, n_envs, 3)):
        before = policy.initial_states(n_envs).pi if state is None else tuple(map(torch.tensor, state))
        if time == 3:  # The environments then differ in how much they have seen.
            before = tuple(torch.cat([0 * part[:, :1], part[:, 1:]], 1) for part in before)
        with torch.no_grad():
            distribution, after = exact.step_actor(obs, doubled(before))
            truth = exact.action_adapter.decode(distribution.mode())[""], *exact.remember_action(after, distribution.mode())
        given = obs.numpy(), tuple(part.numpy() for part in before), None, True
        (action, state), plain = model.predict(*given), policy.predict(*given)
        steps.append([list(map(torch.as_tensor, path)) for path in ((action, *state), (plain[0], *plain[1]), truth)])
    assert_as_accurate(*([torch.stack(parts) for parts in zip(*path, strict=True)] for path in zip(*steps, strict=True)))


@pytest.mark.parametrize("shape", [(3,), (4, 3)])
@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_every_kind_of_action(actions, shape):
    assert_predicts_alike(like_auto(actions), torch.randn(8, *shape).numpy())


@pytest.mark.parametrize("n_matrices", [1, 3])
@pytest.mark.parametrize("options", [{}, {"squash_output": True}, {"use_expln": True}])
def test_gsde(options, n_matrices):
    model = unsettled_model(options | {"log_std_init": -2}, "box", use_sde=True)
    model.policy.reset_noise(n_matrices)
    assert_predicts_alike(model, [OBS] * 3)


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_every_kind_of_observation(name):
    space = copy.deepcopy(OBSERVATION_SPACES[name])
    space.seed(0)
    assert_predicts_alike(unsettled_model(LIKE_AUTO, observation_space=space), [space.sample() for _ in range(3)])


def test_masks_and_a_memory_that_is_never_reset():
    model = unsettled_model({"reset_memory": False}, spaces.MultiDiscrete([2, 3]))
    assert_predicts_alike(model, [OBS] * 4, action_masks=np.array([[1, 0, 0, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 0, 1]]))


@pytest.mark.parametrize(
    "change", [np.float64, torch.tensor, np.asfortranarray, lambda part: np.broadcast_to(part, part.shape)]
)
def test_a_state_in_another_form(change):
    model = like_auto()
    state = model.predict(OBS)[1]
    np.testing.assert_equal(model.predict(OBS, list(map(change, state)), None, True), model.predict(OBS, state, None, True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_wild_state_has_the_outcome_that_it_has_in_torch(value):
    model = like_auto()
    state = tuple(np.full_like(part, value) if part.dtype == np.float32 else part for part in model.predict(OBS)[1])
    assert outcome(lambda: model.predict(OBS, state)) is outcome(lambda: model.policy.predict(OBS, state)) is ValueError


@pytest.mark.parametrize("kind", ["in place", "new data", "shorter", "hook"])  # test_acting.py tries them all.
def test_any_change_between_two_calls_has_the_outcome_that_it_has_in_torch(kind):
    original = like_auto().policy
    arguments = OBS, original.predict(-OBS)[1], None, True
    for name, change in single_changes(original, kind):
        policy = copy.deepcopy(original)
        assert fastest_predict(policy) != policy.predict
        change(policy)
        ours, plain = (outcome(lambda it=it: it(*arguments)) for it in (fastest_predict(policy), policy.predict))
        if isinstance(plain, type):
            assert isinstance(ours, type), name
        else:
            torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4, msg=name)


@pytest.mark.parametrize("owner", ["instance", "subclass", "class"])
@pytest.mark.parametrize("method", ["predict", "step_actor", "action_distribution", "extract_features", "initial_states"])
def test_a_method_that_is_replaced_later_is_called(method, owner, monkeypatch):
    model = unsettled_model(policy=type("Subclass", (RecurrentActorCriticPolicy,), {}))
    assert is_fast(model)
    owners = {"instance": model.policy, "subclass": type(model.policy), "class": RecurrentActorCriticPolicy}
    with monkeypatch.context() as patch:
        patch.setattr(owners[owner], method, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.predict(OBS)


def test_new_data_counts_in_a_memory_that_the_critic_has_too():
    model = unsettled_model(actions="box")
    model.policy.critic_memory = model.policy.actor_memory
    assert is_fast(model)
    for weight in model.policy.actor_memory.parameters():
        weight.data = 3 * weight.data
    assert_predicts_alike(model, [OBS])


def test_a_layer_that_is_added_to_an_empty_head_counts():
    model = unsettled_model(actions="box", net_arch=[])
    assert is_fast(model)
    model.policy.mlp_extractor.policy_net.append(torch.nn.Linear(8, 8))
    assert_predicts_alike(model, [OBS])


def test_predicting_switches_dropout_off_and_follows_a_new_policy():
    model, other = (
        unsettled_model({"lstm_kwargs": {"dropout": 0.9}, "n_lstm_layers": 2}, "box", seed=seed) for seed in (0, 1)
    )
    for policy in model.policy, other.policy:
        model.policy = policy.train()
        torch.testing.assert_close(model.predict(OBS, deterministic=True), policy.predict(OBS, deterministic=True))
        assert is_fast(model)


def test_copies_and_files_have_weights_of_their_own(tmp_path):
    model = like_auto()
    agent = Agent(model)
    expected = agent.act(OBS)
    agent.reset()
    model.predict(OBS)
    model.save(tmp_path / "model.zip")
    copies = [copy.deepcopy(agent), pickle.loads(pickle.dumps(agent)), Agent(copy.deepcopy(model))]
    model.policy.action_net.bias.data += 1
    for other in *copies, Agent(RecurrentPPO.load(tmp_path / "model.zip", device="cpu", allow_code=False)):
        np.testing.assert_array_equal(other.act(OBS), expected)
    assert not np.allclose(agent.act(OBS), expected)


def test_a_large_batch_gets_what_torch_gives():
    model, obs = like_auto(), torch.randn(300, 3).numpy()
    torch.testing.assert_close(*(it.predict(obs, deterministic=True) for it in (model, model.policy)))
