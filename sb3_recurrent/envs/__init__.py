"""Small tasks that need memory, and wrappers that suit agents with one. Importing this registers the tasks."""

import gymnasium as gym

from sb3_recurrent.envs.action_sequence import ActionSequence
from sb3_recurrent.envs.bandit import TwoArmedBandit
from sb3_recurrent.envs.cue_recall import CueRecall
from sb3_recurrent.envs.hidden_velocity import CartPoleHiddenVelocity, PendulumHiddenVelocity
from sb3_recurrent.envs.n_back import NBack
from sb3_recurrent.envs.nested import FlattenNestedObservation
from sb3_recurrent.envs.previous_action_reward import PreviousActionReward
from sb3_recurrent.envs.t_maze import PassiveTMaze
from sb3_recurrent.envs.trials import Trials

__all__ = [
    "ActionSequence",
    "CartPoleHiddenVelocity",
    "CueRecall",
    "FlattenNestedObservation",
    "NBack",
    "PassiveTMaze",
    "PendulumHiddenVelocity",
    "PreviousActionReward",
    "Trials",
    "TwoArmedBandit",
]

# The ids have no namespace because rl-zoo uses them as folder names.
gym.register("ActionSequence-v0", f"{__name__}:ActionSequence")
gym.register("CartPoleHiddenVelocity-v0", f"{__name__}:CartPoleHiddenVelocity", max_episode_steps=500, reward_threshold=475.0)
gym.register("CueRecall-v0", f"{__name__}:CueRecall")
gym.register("NBack-v0", f"{__name__}:NBack")
gym.register("PassiveTMaze-v0", f"{__name__}:PassiveTMaze")
gym.register("PendulumHiddenVelocity-v0", f"{__name__}:PendulumHiddenVelocity", max_episode_steps=200)
gym.register("TwoArmedBandit-v0", f"{__name__}:TwoArmedBandit")
