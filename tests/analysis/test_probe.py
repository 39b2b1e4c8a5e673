import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import RecurrentPPO, probe_memory
from sb3_recurrent.analysis import MemoryProbe
from sb3_recurrent.envs import CueRecall, NBack
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_evaluation
from tests.deploy.helpers import MaskedNoise, Noise, lively_model, vec_env

KNOWN_HORIZONS = [
    (CueRecall, {"delay": 2}, 3),  # The cue is one step further back than the delay is long.
    (NBack, {"n": 2, "n_symbols": 2, "length": 12}, 2),
    (NBack, {"n": 0, "n_symbols": 2, "length": 12}, 0),
]


@pytest.mark.parametrize(("task", "arguments", "horizon"), KNOWN_HORIZONS)
def test_the_horizon_of_a_trained_agent_is_its_tasks(task, arguments, horizon, seed=0):
    env = make_vec_env(task, n_envs=16, env_kwargs=arguments)
    network = {"memory": "gru", "memory_kwargs": {"hidden_size": 32, "init": "torch"}, "net_arch": []}
    model = RecurrentPPO("MlpLstmPolicy", env, "lin_1e-2", n_steps=24, n_epochs=4, gamma=0.5, seed=seed, policy_kwargs=network)
    probe = probe_memory(model.learn(8_000), env, n_episodes=96)
    assert probe.full_returns.mean() == (1 if task is CueRecall else 0)
    assert probe.horizon == horizon


class PaidByAction(Noise):
    def __init__(self):
        super().__init__(action_space=spaces.Box(-50, 50, (1,)))

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action[0]), *rest


def return_by_replaying(model, k, seed, n_in_a_row):
    """Before every action, start the memory afresh and feed it the last `k + 1` observations."""
    env, seen, codes, total = PaidByAction(), [], {}, 0
    for episode in range(n_in_a_row):
        (obs, _), done = env.reset(seed=None if episode else seed), False
        seen = [] if model.policy.reset_memory else seen
        while not done:
            seen.append(obs)
            state = None
            for index in range(len(seen))[-k - 1 :]:
                action, state = model.predict(seen[index], state, state is None, deterministic=True)
                if model.policy.remembers_action:  # An earlier step's is the one that was taken then.
                    state = (*state[:-1], codes.setdefault(index, state[-1]))
            obs, reward, done, _, _ = env.step(action)
            total += reward
    return total / n_in_a_row


@pytest.mark.parametrize("reset_memory", [True, False])
@pytest.mark.parametrize("memory", MEMORY_KINDS)
def test_returns_equal_those_of_replaying_the_last_steps(memory, reset_memory):
    model = lively_model(PaidByAction(), memory, {"reset_memory": reset_memory})
    probe = probe_memory(model, vec_env(2, PaidByAction), horizons=[3, 1], n_episodes=3, seed=5, trial_length=2)
    assert list(probe.returns) == [0, 1, 3]
    seed_for_evaluation(twin := vec_env(), 5)
    seeds = range(pending_seed(twin), pending_seed(twin) + 3)
    for k, returns in (probe.returns | {99: probe.full_returns}).items():
        np.testing.assert_allclose(returns, [return_by_replaying(model, k, seed, 2) for seed in seeds], atol=1e-3)


def test_masked_agents_play_legal_actions():
    env = MaskedNoise()  # It asserts that they do.
    assert probe_memory(lively_model(env).learn(1), env, n_episodes=4, deterministic=False).horizon == 0


def test_table_verdict_and_plot(tmp_path):
    full = np.array([10.0, 12.0])
    # Memory is worth 8. A loss of 1 is more than 5% of that, and 0.25 is not.
    probe = MemoryProbe({0: full - 8, 2: full - 1, 4: full - 0.25}, full)
    assert probe.horizon == 4
    assert [line.split() for line in str(probe).splitlines()[1:5]] == [
        ["0", "3", "1"],
        ["2", "10", "1"],
        ["4", "10.75", "1"],
        ["all", "11", "1"],
    ]
    assert list(probe.plot(tmp_path / "probe.svg").axes[0].lines[1].get_ydata()) == [3, 10, 10.75]
    assert str(probe).endswith("its last 4 step(s) are enough for 95% of the gain.")
    assert str(MemoryProbe({0: full - 8, 4: full}, full)).endswith("its last 4 step(s) are enough.")
    assert "needs more than its last 2" in str(MemoryProbe({0: full - 8, 2: full - 1}, full))
    # Losses of 3 and -1 have the mean 1 and the standard error 2.
    assert MemoryProbe({0: full - [3, -1]}, full).horizon == 0


def test_a_memory_that_is_worth_a_negligible_share_of_the_return_is_of_no_real_use():
    full = np.array([-190_000.0, -200_000.0])
    probe = MemoryProbe({0: full - 0.7, 1: full - 0.5, 2: full}, full)
    assert probe.horizon == 0
    assert str(probe).endswith("no real use of its memory: that is worth 0.7 of a return of -195,000.")
    assert MemoryProbe({0: full - 700, 1: full - 100, 2: full}, full).horizon == 2


@pytest.mark.parametrize(
    "arguments", [{"horizons": [-1]}, {"horizons": 4}, {"n_episodes": 1}, {"trial_length": 0}, {"seed": -1}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        probe_memory(lively_model(Noise()), Noise(), **arguments)


def test_large_returns_are_written_out():
    probe = MemoryProbe({0: np.array([-150_000.0, -130_000.0])}, np.array([0.25, 0.75]))
    assert [line.split() for line in str(probe).splitlines()[1:3]] == [["0", "-140,000", "10,000"], ["all", "0.5", "0.25"]]


@pytest.mark.parametrize("longest", [0, 2])
def test_a_short_memory_has_autos_inputs_and_is_rewound_as_in_play(longest):
    options = {"previous_action": True, "clock": True, "observation_change": True, "rewind_memory": True}
    model = lively_model(PaidByAction(), ["gru", "sums"], options, head_gain=50)
    model.policy.stage(StepCounter).longest.fill_(longest)
    probe = probe_memory(model, vec_env(3, PaidByAction), horizons=[1, 3], n_episodes=6, seed=5)
    seed_for_evaluation(twin := vec_env(), 5)
    for k, returns in probe.returns.items():
        expected = [return_by_replaying(model, k, pending_seed(twin) + index, 1) for index in range(6)]
        np.testing.assert_allclose(returns, expected, atol=1e-3)
