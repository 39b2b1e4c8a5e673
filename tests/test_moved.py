import importlib
import pickle

import pytest

# A class or function that each former module defined, and where it is today.
MOVES = [
    ("algorithms.base", "RecurrentOnPolicyAlgorithm", "algorithms.on_policy"),
    ("algorithms.cloning", "CloningLosses", "cloning.cloner"),
    ("algorithms.collection", "Position", "training.collector"),
    ("algorithms.demonstrations", "Demonstration", "cloning.demonstrations"),
    ("algorithms.environments", "wrap_env", "vec_env.wrapping"),
    ("algorithms.environments", "EnvironmentFault", "vec_env.faults"),
    ("algorithms.optimizing", "prepare_optimizer", "training.optimizers"),
    ("cli.stacking", "OneHotParts", "cli.environments"),
    ("deploy.normalization", "Normalization", "deploy.models"),
    ("policies.actions", "ActionAdapter", "spaces.actions"),
    ("policies.distributions", "Gaussian", "spaces.distributions"),
    ("policies.masks", "check_masks", "spaces.masks"),
    ("policies.masks", "read_masks", "vec_env.masks"),
    ("policies.network", "Evaluation", "policies"),
    ("policies.observations", "ObservationAdapter", "spaces.observations"),
    ("policies.reward_predictor", "RewardPredictor", "policies.auxiliary_losses"),
]


@pytest.mark.parametrize(("former", "name", "home"), MOVES)
def test_a_pickle_finds_what_has_moved(former, name, home):
    found = pickle.loads(f"csb3_recurrent.{former}\n{name}\n.".encode())
    assert found is getattr(importlib.import_module(f"sb3_recurrent.{home}"), name)


def test_other_modules_stay_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("sb3_recurrent.policies.no_such_module")
