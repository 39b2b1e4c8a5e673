"""Writes a tiny checkpoint of each memory kind that lacks one in the present format, with the actions that it takes.

Run it after adding a kind or a format: `python tests/checkpoints/data/make_checkpoints.py`. It never replaces a file, since
the files stand for those that users already have.
"""

import json
from pathlib import Path

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.checkpoints.archive import FORMAT_VERSION
from sb3_recurrent.memory import MEMORY_KINDS

FOLDER = Path(__file__).parent / f"v{FORMAT_VERSION}"


def make(kind):
    memory_kwargs = {"hidden_size": 4} | ({"window": 3, "n_heads": 2} if kind == "transformer" else {})
    model = RecurrentPPO(
        "MlpLstmPolicy",
        "Pendulum-v1",
        learning_rate=LinearSchedule(1e-2, 1e-3, 1.0),
        n_steps=16,
        n_epochs=2,
        normalize_value=True,
        policy_kwargs={"memory": kind, "memory_kwargs": memory_kwargs, "net_arch": [], "critic_memory": "shared"},
        seed=0,
        device="cpu",
    ).learn(32)
    model.policy.action_net.weight.data *= 10  # A nearly fresh head would hide a change in the memory.
    model.save(FOLDER / f"{kind}.zip")

    observations, state, actions = np.random.default_rng(0).uniform(-1, 1, (8, 3)).round(2), None, []
    for observation in observations:
        action, state = model.predict(observation, state, deterministic=True)
        actions.append(round(action.item(), 7))
    (FOLDER / f"{kind}.json").write_text(json.dumps({"observations": observations.tolist(), "actions": actions}) + "\n")


if __name__ == "__main__":
    for kind in MEMORY_KINDS:
        if not (FOLDER / f"{kind}.zip").exists():
            make(kind)
