"""Files that earlier releases wrote. If one fails, mend the reader: never make the file again."""

import json
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.checkpoints.archive import FORMAT_VERSION
from sb3_recurrent.memory import MEMORY_KINDS

DATA = Path(__file__).parent / "data"
each_file = pytest.mark.parametrize("path", sorted(DATA.glob("v*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")


def test_every_memory_kind_has_a_file():
    assert {path.stem for path in DATA.glob(f"v{FORMAT_VERSION}/*.zip")} == set(MEMORY_KINDS), "run data/make_checkpoints.py"


@each_file
@pytest.mark.parametrize("allow_code", [True, False])
def test_it_takes_the_expected_actions_and_trains_on(path, allow_code):
    expected = json.loads(path.with_suffix(".json").read_text())
    model, state = RecurrentPPO.load(path, "Pendulum-v1", "cpu", force_reset=False, allow_code=allow_code), None
    for observation, expected_action in zip(expected["observations"], expected["actions"], strict=True):
        action, state = model.predict(np.array(observation), state, deterministic=True)
        assert action.item() == pytest.approx(expected_action, abs=1e-5)
    assert model._last_lstm_states.pi[0].any()

    model.set_env("Pendulum-v1")
    model.learn(16, reset_num_timesteps=False)
    # Three updates of two epochs, two of them before the save.
    assert {float(model.policy.optimizer.state[weight]["step"]) for weight in model.policy.parameters()} == {6}


@each_file
def test_sb3_still_reads_it(path):
    assert load_from_zip_file(path, device="cpu")[0]["policy_class"] is RecurrentPPO.policy_aliases["MlpLstmPolicy"]
