"""Makes rl-zoo's `ppo_lstm` ours: `python -m rl_zoo3.train --algo ppo_lstm --gym-packages sb3_recurrent.zoo ...`."""

import rl_zoo3

from sb3_recurrent import RecurrentPPO

rl_zoo3.ALGOS["ppo_lstm"] = RecurrentPPO
