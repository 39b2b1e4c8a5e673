"""A memory of your own: give it `output_size`, `initial_state` and `step`, and pass the class as `memory`.

Run with `python examples/custom_memory.py`. Guessing scores 0.5, and remembering the cue 1.
"""

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import Tensor, nn

from sb3_recurrent import Memory, RecurrentPPO


class GatedAverage(Memory):
    """A running average, with a gate that decides how much of each step to let in."""

    def __init__(self, input_size: int, hidden_size: int = 32) -> None:
        super().__init__()
        self.output_size = hidden_size
        self.gate = nn.Linear(input_size, hidden_size)
        self.content = nn.Linear(input_size, hidden_size)

    def initial_state(self, batch_size: int) -> tuple[Tensor, ...]:
        # A state is a tuple of tensors with the batch on axis 1.
        return (torch.zeros(1, batch_size, self.output_size),)

    def step(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        # Episodes are not your concern: the policy resets the state.
        average = torch.lerp(state[0][0], self.content(x), self.gate(x).sigmoid())
        return average, (average.unsqueeze(0),)


def main(seed: int = 0) -> float:
    env = make_vec_env("CueRecall-v0", n_envs=16, env_kwargs={"delay": 3})
    policy_kwargs = {"memory": GatedAverage, "memory_kwargs": {"hidden_size": 16}, "net_arch": [32]}
    model = RecurrentPPO(
        "MlpPolicy", env, learning_rate=1e-2, n_steps=40, batch_size=160, n_epochs=4, policy_kwargs=policy_kwargs, seed=seed
    )
    model.learn(15_000)
    rewards, _ = evaluate_policy(model, env, n_eval_episodes=200, return_episode_rewards=True)
    return float(torch.tensor(rewards).mean())


if __name__ == "__main__":
    print(f"Share of right answers: {main():.2f}")
