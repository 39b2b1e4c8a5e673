"""Clone a clumsy demonstrator of a memory task, then let PPO improve on the clone.

python examples/cloning.py --steps 40000 --seed 0

The task is CartPole without its velocities. The demonstrator sees them; the agent has to infer them from its memory
of positions and of its own pushes.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent import RecurrentPPO, evaluate_policy
from sb3_recurrent.envs import PreviousActionReward

TASK = "CartPoleHiddenVelocity-v0"
SLIP_CHANCE = 0.25
N_STAGES = 10


def demonstrate(n_episodes: int, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Episodes of a controller that pushes the way the pole is falling, but often slips."""
    env: Any = PreviousActionReward(gym.make(TASK))
    episodes = []
    for _ in range(n_episodes):
        observation, _ = env.reset(seed=int(rng.integers(2**31)))
        observations, actions, done = [], [], False
        while not done:
            _, _, angle, angular_velocity = env.unwrapped.state
            observations.append(observation)
            actions.append(int((angle + 0.3 * angular_velocity > 0) != (rng.random() < SLIP_CHANCE)))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            done = terminated or truncated
        episodes.append((np.array(observations), np.array(actions)))
    return episodes


def new_model(seed: int) -> RecurrentPPO:
    env = VecNormalize(make_vec_env(TASK, n_envs=8, wrapper_class=PreviousActionReward))
    return RecurrentPPO("MlpLstmPolicy", env, batch_size=256, n_epochs=4, policy_kwargs={"lstm_hidden_size": 64}, seed=seed)


def mean_return(model: RecurrentPPO) -> float:
    """Of sampled actions, as in training, over 50 episodes."""
    training_env: Any = model.get_vec_normalize_env()
    env = VecNormalize(make_vec_env(TASK, n_envs=50, seed=1_000_000, wrapper_class=PreviousActionReward), training=False)
    env.obs_rms = training_env.obs_rms
    return float(np.mean(evaluate_policy(model, env, n_eval_episodes=50, deterministic=False)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000, help="steps of PPO")
    parser.add_argument("--episodes", type=int, default=100, help="demonstrations")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    episodes = demonstrate(args.episodes, np.random.default_rng(args.seed))
    print(f"Demonstrator's return: {np.mean([len(actions) for _, actions in episodes]):.0f}")

    clone, novice = new_model(args.seed), new_model(args.seed)
    losses = clone.pretrain(episodes, learning_rate=3e-3)
    print(f"Held-out loss: {losses.held_out[0]:.3f} after the first epoch, {losses.held_out[-1]:.3f} after the last")

    print("PPO steps   from the clone   from scratch")
    for stage in range(N_STAGES + 1):
        for model in clone, novice:
            if (steps_due := stage * args.steps // N_STAGES - model.num_timesteps) > 0:
                model.learn(steps_due, reset_num_timesteps=False)
        print(f"{clone.num_timesteps:9,} {mean_return(clone):16.0f} {mean_return(novice):14.0f}", flush=True)


if __name__ == "__main__":
    main()
