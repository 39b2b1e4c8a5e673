"""Makes rl-zoo's `ppo_lstm` ours: `python -m rl_zoo3.train --algo ppo_lstm --gym-packages sb3_recurrent.zoo ...`."""

from sb3_recurrent.cli.registration import register

register()
