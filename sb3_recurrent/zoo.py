"""Gives rl-zoo our algorithms: `python -m rl_zoo3.train --algo ppo_lstm --gym-packages sb3_recurrent.zoo ...`.

The zoo checks `--algo` before it imports those packages. For a name that is new to it, this module also starts its trainer:
`python -m sb3_recurrent.zoo --algo sac_lstm ...`.
"""

from sb3_recurrent.cli.registration import register

register()

if __name__ == "__main__":
    from rl_zoo3.train import train

    train()
