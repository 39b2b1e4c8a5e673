import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_recurrent import RecurrentPPO, WindowExtractor, evaluate_policy
from sb3_recurrent.cloning.cloner import demonstration_batches
from sb3_recurrent.cloning.demonstrations import read_episodes
from sb3_recurrent.memory import MEMORY_KINDS
from tests import toy_tasks
from tests.scripted import REMEMBERING_KINDS, Scripted
from tests.toy_tasks import (
    AnyActionRecall,
    Everything,
    MaskedRecall,
    Recall,
    many,
    play,
    reloaded,
    score,
    sharpen,
    tiny_model,
)

QUICK = {"n_epochs": 15, "batch_size": 32, "learning_rate": 1e-2}
BOX = spaces.Box(-1, 1, (1,))


def expert(env, n_episodes=64):
    return play(env, lambda env: env.answer(), n_episodes)


def stacked(space, steps):
    return concatenate(space, steps, create_empty_array(space, len(steps)))


def like_minari(env, episode):
    """Minari's `EpisodeData` holds Dicts and Tuples part by part, and one more observation than actions."""
    return SimpleNamespace(
        observations=stacked(env.observation_space, episode["observations"]),
        actions=stacked(env.action_space, episode["actions"]),
        infos={},
    )


def weights(model):
    return {name: weight.clone() for name, weight in model.policy.state_dict().items()}


def changed(model, before):
    return {name for name, weight in model.policy.state_dict().items() if not torch.equal(weight, before[name])}


@pytest.mark.parametrize("memory", REMEMBERING_KINDS)
def test_every_memory_clones_a_memory_task(memory):
    model = tiny_model(Recall(5), memory)
    losses = model.pretrain(expert(Recall(5)), **QUICK)
    assert len(losses.training) == len(losses.held_out) == 15
    assert losses.held_out[-1] < 0.05
    assert score(reloaded(model), Recall(5)) == 1


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 7]]),
        spaces.MultiBinary(3),
        spaces.Box(-1, 2, (2, 2)),
        spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=BOX, b=spaces.MultiBinary(2))]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_every_action_space_is_cloned(space):
    model = tiny_model(AnyActionRecall(space))
    model.pretrain(expert(AnyActionRecall(space)), **QUICK)
    assert score(model, AnyActionRecall(space)) > 0.9


def test_squashed_actions_are_cloned_even_at_their_bounds():
    env = AnyActionRecall(spaces.Box(10, 30, (1,)))
    model = tiny_model(env, policy_kwargs={"squash_output": True}, use_sde=True)
    model.pretrain(expert(env), **QUICK)
    assert score(model, env) > 0.9


def test_all_features_are_cloned_together():
    episodes = expert(Everything())
    for episode in episodes:
        for observation in episode["observations"]:
            del observation["secret"]
    policy_kwargs = {"critic_only_keys": ["secret"], "features_extractor_class": WindowExtractor}
    model = tiny_model(Everything(), "lstm", policy_kwargs, action_std=0.3, critic_learning_rate=1e-3)
    model.pretrain(episodes, **QUICK)
    assert score(reloaded(model, Everything()).learn(16), Everything()) > 0.85


def test_masks_shape_the_loss_and_are_required_afterwards():
    episodes = expert(MaskedRecall(2000), 8)
    model = tiny_model(MaskedRecall(2000))
    losses = model.pretrain(episodes, n_epochs=1, held_out=0)
    n_legal = [mask.sum() for episode in episodes for mask in episode["action_masks"]]
    assert losses.training == [pytest.approx(np.log(n_legal).mean(), abs=0.01)]
    assert losses.held_out == []
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.zeros(1))


def test_every_form_of_an_episode_reads_alike():
    env = Everything()
    policy, (episode,) = tiny_model(env).policy, expert(env, 1)
    observations, actions, masks = episode.values()
    by_part = like_minari(env, episode)
    by_part.action_masks = {"order": np.stack([mask["order"] for mask in masks])}
    forms = [episode, by_part, (observations[:-1], actions, masks), [tuple(observations), tuple(actions), masks + masks[:1]]]
    first, *others, unmasked = read_episodes(iter([*forms, like_minari(env, episode)]), policy)
    assert first.actions.tolist() == [[env.sign, env.sign > 0]] * 2
    np.testing.assert_equal(others, [first] * 3)
    np.testing.assert_equal(unmasked, first._replace(masks=np.ones((2, 4))))


@pytest.mark.parametrize("n_steps", [2, 3])
@pytest.mark.parametrize("is_nested", [False, True])
def test_masks_are_read_part_by_part_as_actions_are(n_steps, is_nested):
    space, actions = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2), BOX]), (np.zeros(n_steps),) * 3
    masks = np.tile([1, 0], (n_steps, 1)), np.ones((n_steps, 2)), None
    if is_nested:
        space, actions, masks = spaces.Dict(x=space), {"x": actions}, {"x": masks}
    (episode,) = read_episodes([(np.zeros((n_steps, 1)), actions, masks)], tiny_model(AnyActionRecall(space)).policy)
    assert episode.masks.tolist() == [[1, 0, 1, 1]] * n_steps


def test_surplus_parts_are_not_dropped():
    model = tiny_model(AnyActionRecall(spaces.Tuple([spaces.Discrete(2)] * 2)))
    with pytest.raises(ValueError, match="Episode 0: Got 3 entries for Tuple"):
        model.pretrain([(np.zeros((5, 1)), np.zeros((5, 3)))])
    with pytest.raises(ValueError, match=r"Episode 0: `action_masks` has the parts \['z'\]"):
        model.pretrain([(np.zeros((5, 1)), np.zeros((5, 2)), {"z": np.ones((5, 2))})])


class PictureRecall(Recall):
    observation_space = spaces.Box(0, 255, (36, 40, 3), np.uint8)

    def observe(self, sign):
        picture = np.zeros(self.observation_space.shape, np.uint8)
        picture[:, :20, sign] = 255
        return picture


def test_channel_last_images_are_cloned():
    policy_kwargs = {"lstm_hidden_size": 16, "net_arch": [], "features_extractor_kwargs": {"features_dim": 16}}
    model = RecurrentPPO("CnnLstmPolicy", PictureRecall(), policy_kwargs=policy_kwargs, seed=toy_tasks.SEED)
    model.pretrain(expert(PictureRecall(), 32), n_epochs=10, batch_size=16, learning_rate=2e-3)
    assert score(model, PictureRecall(), 20) == 1


class OffsetRecall(Recall):
    observation_space = spaces.Box(900, 1100, (1,))

    def observe(self, sign):
        return 1000 + 20 * super().observe(sign)


@pytest.mark.parametrize("is_dict", [False, True])
def test_raw_observations_are_normalised_and_stay_so_in_learning(is_dict):
    def make_env():
        env, space = OffsetRecall(), spaces.Dict(x=OffsetRecall.observation_space)
        return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, space) if is_dict else env

    env = VecNormalize(many(make_env))
    episodes = [like_minari(make_env(), episode) for episode in expert(make_env())]
    untouched = copy.deepcopy(episodes)
    model = tiny_model(env)
    model.pretrain(episodes, **QUICK)
    assert (env.obs_rms["x"] if is_dict else env.obs_rms).mean == pytest.approx(1000, abs=5)
    assert evaluate_policy(model.learn(256), env, 40)[0] == 1
    np.testing.assert_equal(vars(episodes[0]), vars(untouched[0]))


def test_stacked_frames_do_not_corrupt_the_statistics_of_single_ones():
    normalizer = VecNormalize(many(Recall))
    with pytest.raises(ValueError, match="Make it the outermost wrapper"):
        tiny_model(VecFrameStack(normalizer, 3)).pretrain([(np.ones((2, 3)), [0, 1])])
    assert normalizer.obs_rms.mean.tolist() == [0]


def test_a_loaded_model_clones_under_the_statistics_that_it_was_trained_with(tmp_path):
    tiny_model(VecNormalize(many(OffsetRecall))).learn(64).save(tmp_path / "model")
    model, seen = RecurrentPPO.load(tmp_path / "model"), []
    model.policy.features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    model.pretrain(expert(OffsetRecall(), 2), n_epochs=1)
    assert 0 < max(seen) < 5  # The raw observations are near 1,000.


def test_frozen_statistics_stay_frozen():
    env = VecNormalize(many(OffsetRecall), training=False)
    tiny_model(env).pretrain(expert(OffsetRecall(), 2), n_epochs=1)
    assert env.obs_rms.mean == 0


@pytest.mark.parametrize("memory", MEMORY_KINDS)
@torch.no_grad()
def test_episodes_longer_than_a_batch_are_replayed_as_a_plain_loop_would(memory):
    policy, rng = sharpen(tiny_model(Recall(), memory)).policy, np.random.default_rng(0)
    episodes = [
        (rng.normal(size=(length, 1)).astype(np.float32), rng.integers(2, size=length)) for length in (30, 1, 16, 3, 9)
    ]
    expected = {}
    for observations, actions in episodes:
        state = policy.initial_states(1).pi
        for observation, action in zip(observations, actions, strict=True):
            distribution, state = policy.step_actor(torch.tensor(observation[None]), state)
            expected[observation.item()] = distribution.log_prob(torch.tensor([[action]])).item()
    replayed = []
    for batch in demonstration_batches(read_episodes(episodes, policy), policy, 8, rng):
        assert batch.lengths.sum() < 16
        replayed += zip(
            batch.observations[:, 0].tolist(), policy.replay_actor(batch).log_prob(batch.actions).tolist(), strict=True
        )
    assert len(replayed) == 59
    assert dict(replayed) == pytest.approx(expected, abs=1e-4)


def test_held_out_episodes_are_not_trained_on(capsys):
    rng = np.random.default_rng(toy_tasks.SEED)
    env = gym.wrappers.TransformObservation(Recall(), lambda x: x, spaces.Box(-9, 9, (100,)))
    noise = [(rng.normal(size=(2, 100)), rng.integers(2, size=2)) for _ in range(40)]
    losses = tiny_model(env, verbose=1).pretrain(noise, held_out=0.5, **QUICK)
    assert losses.training[-1] < 0.2
    assert losses.held_out[-1] > 0.5
    assert f"epoch 15/15: loss {losses.training[-1]:.4f}, held-out loss {losses.held_out[-1]:.4f}" in capsys.readouterr().out


def test_the_deviation_stops_at_its_floor():
    model = tiny_model(AnyActionRecall(BOX))
    model.pretrain(expert(AnyActionRecall(BOX)), **QUICK | {"n_epochs": 30}, min_std=0.6)
    assert model.policy.log_std.exp().item() == pytest.approx(0.6)


def test_the_seed_decides_the_clone():
    first, second = (tiny_model(Recall()) for _ in range(2))
    assert first.pretrain(expert(Recall()), n_epochs=2, batch_size=8) == second.pretrain(
        expert(Recall()), n_epochs=2, batch_size=8
    )


@pytest.mark.parametrize("critic_memory", ["separate", "shared", "detached", "none"])
def test_the_critic_catches_up_alone_even_after_a_save(critic_memory):
    model = tiny_model(Recall(), policy_kwargs={"critic_memory": critic_memory}).learn(16)
    model.pretrain(expert(Recall()), n_epochs=1, critic_warmup=2)
    assert not model.policy.optimizer.state_dict()["state"]
    model = reloaded(model, Recall())
    before = weights(model)
    moved = changed(model.learn(32), before)
    assert "value_net.weight" in moved
    assert all("critic" in name or "value_net" in name for name in moved)
    assert "action_net.weight" in changed(model.learn(16), before)


class Rewards(BaseCallback):
    def __init__(self):
        super().__init__()
        self.means = []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.means.append(buffer.rewards.sum() / buffer.episode_starts.sum())


@pytest.mark.parametrize("critic_memory", ["separate", "shared"])
def test_ppo_improves_on_a_clone_without_falling_behind_it(critic_memory):
    rng = np.random.default_rng(0)
    sloppy = play(Recall(4), lambda env: env.answer() if rng.random() < 0.8 else 1 - env.answer(), 200)
    model = tiny_model(many(lambda: Recall(4)), policy_kwargs={"critic_memory": critic_memory}, n_steps=64, learning_rate=3e-3)
    model.pretrain(sloppy, n_epochs=6, batch_size=64, learning_rate=1e-2, critic_warmup=2)
    rewards = Rewards()
    model.learn(10 * 512, rewards)
    assert min(rewards.means) > 0.65
    assert rewards.means[-1] > 0.9


GOOD = np.zeros((3, 1)), np.zeros(3)


@pytest.mark.parametrize(
    ("episode", "error", "message"),
    [
        ((np.zeros((3, 2)), np.zeros(3)), ValueError, r"`observations` has shape \(3, 2\), but must be \(steps, 1\)"),
        ((np.zeros((3, 1)), np.zeros((3, 2))), ValueError, r"`actions` has shape \(3, 2\)"),
        ((np.zeros((5, 1)), np.zeros(3)), ValueError, "`observations` has 5 steps for 3 actions"),
        (([[0], [0, 0]], [0, 0]), ValueError, "The steps of `observations` differ in shape"),
        (([[0], [np.nan]], [0, 0]), ValueError, r"At step 1, observation\[0\] is nan"),
        ((GOOD[0], [0, 0, 2]), ValueError, "At step 2, `actions` is 2"),
        ((GOOD[0], [0, 0.5, 1]), ValueError, "At step 1, `actions` is 0.5"),
        ((GOOD[0], ["a", "b", "c"]), TypeError, "`actions` must be numbers"),
        (([], []), ValueError, "`observations` must hold one entry for each step"),
        ((np.zeros(1), 1), ValueError, "`actions` must hold one entry for each step"),
        ((*GOOD, [[1, 1], [0, 1], [1, 1]]), ValueError, "The action at step 1 is one that its mask forbids"),
        ((*GOOD, [[1, 1], [1, 1], [0, 0]]), ValueError, "Step 2 has no legal action"),
        ((*GOOD, np.ones((3, 3))), ValueError, "The action mask of step 0 has 3 entries"),
        ((*GOOD, np.ones((1, 2))), ValueError, "`action_masks` has 1 steps"),
        ({"states": GOOD[0], "actions": GOOD[1]}, TypeError, r"An episode must be .* got the keys \['states', 'actions'\]"),
        (GOOD[0], TypeError, "An episode must be .* Put a single episode in a list"),
    ],
)
def test_a_bad_episode_is_named_before_anything_changes(episode, error, message):
    model = tiny_model(Recall())
    before = weights(model)
    with pytest.raises(error, match=f"Episode 1: {message}"):
        model.pretrain([GOOD, episode])
    assert not changed(model, before)


def test_missing_and_uneven_parts_are_named():
    env = Everything()
    model, episode = tiny_model(env), like_minari(env, expert(env, 1)[0])
    with pytest.raises(ValueError, match=r"Episode 0: `actions` lacks \['order'\]"):
        model.pretrain([(episode.observations, {"amount": [0, 0]})])
    with pytest.raises(ValueError, match="Episode 0: The parts of `actions` have different numbers of steps"):
        model.pretrain([(episode.observations, {"amount": [0, 0], "order": [1]})])


def test_actions_beyond_the_bounds_are_clipped_with_a_warning():
    with pytest.warns(UserWarning, match="are clipped"):
        (episode,) = read_episodes([(GOOD[0], [0.5, 7, -7])], tiny_model(AnyActionRecall(BOX)).policy)
    assert episode.actions.tolist() == [[0.5], [1], [-1]]


@pytest.mark.parametrize(
    ("episodes", "kwargs", "error", "message"),
    [
        ([], {}, ValueError, "`episodes` is empty"),
        ({"observations": GOOD[0], "actions": GOOD[1]}, {}, TypeError, "must be a list of episodes"),
        ([GOOD], {"held_out": 20}, ValueError, "`held_out` must be between 0 and 1"),
        ([GOOD], {"batch_size": 0}, ValueError, "`batch_size` must be at least 1"),
    ],
)
def test_bad_arguments_are_explained(episodes, kwargs, error, message):
    with pytest.raises(error, match=message):
        tiny_model(Recall()).pretrain(episodes, **kwargs)


def test_the_weights_of_the_best_held_out_epoch_are_kept():
    """The two episodes disagree on their last two steps, so the held-out loss first falls and then rises."""
    episodes = [(np.zeros((6, 1)), actions) for actions in ([0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 1, 0])]
    model = tiny_model(Recall())
    losses = model.pretrain(episodes, n_epochs=60, learning_rate=0.03, held_out=0.5)
    assert min(losses.held_out) < min(losses.held_out[0], losses.held_out[-1]) - 0.05
    read = read_episodes(episodes, model.policy)
    batches = [next(demonstration_batches([episode], model.policy, 8, np.random.default_rng(0))) for episode in read]
    kept = [-model.policy.replay_actor(batch).log_prob(batch.actions).mean().item() for batch in batches]
    assert pytest.approx(min(losses.held_out), abs=1e-5) in kept


def test_trajectories_with_the_names_of_imitation_are_read():
    class DictObs:
        def unwrap(self):
            return {"place": np.arange(4.0)[:, None]}

    policy = tiny_model(
        Scripted(observation_space=spaces.Dict(place=spaces.Box(0, 9, (1,))), action_space=spaces.Discrete(2))
    ).policy
    trajectory = {"obs": DictObs(), "acts": np.array([1, 0, 1]), "infos": None, "terminal": True}
    for episode in read_episodes([trajectory, SimpleNamespace(**trajectory)], policy):
        assert episode.observations["place"].ravel().tolist() == [0, 1, 2] and episode.actions.ravel().tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="several episodes"):
        read_episodes([trajectory | {"dones": np.array([False, True, False])}], policy)


def test_a_frozen_actor_is_refused_and_a_frozen_critic_needs_no_warm_up():
    model, episodes = tiny_model(Recall()), expert(Recall(), 2)
    for parameter in model.policy.critic_parameters():
        parameter.requires_grad_(False)
    model.pretrain(episodes, n_epochs=1)
    before = weights(model)
    assert not changed(model.learn(1), before)
    model.policy.requires_grad_(False)
    with pytest.raises(ValueError, match="The actor has nothing to train"):
        model.pretrain(episodes)


def test_float64_demonstrations_reach_the_policy_unrounded():
    policy = tiny_model(Scripted(observation_space=spaces.Box(0, 2e9, (1,), np.float64))).policy
    episodes = read_episodes([([1.7e9 - 1, 1.7e9 + 1], [0, 1])], policy)
    (batch,) = demonstration_batches(episodes, policy, 2, np.random.default_rng(0))
    assert batch.observations.ravel().tolist() == [1.7e9 - 1, 1.7e9 + 1]
