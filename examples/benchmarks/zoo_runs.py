"""Time whole rl-zoo runs, start-up included, and evaluate the agents they leave."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

RESULTS = Path(__file__).parent / "results" / "zoo_runs.jsonl"
PLUGIN_FLAGS = {"sb3_contrib": [], "sb3_recurrent": ["--gym-packages", "sb3_recurrent.zoo"]}


def final_return(library: str, env_id: str, run: Path) -> float:
    import rl_zoo3.import_envs  # noqa: F401  (registers the NoVel tasks)

    env = VecNormalize.load(str(run / env_id / "vecnormalize.pkl"), make_vec_env(env_id, n_envs=10, seed=1000))
    env.training = False
    model = __import__(library).RecurrentPPO.load(run / f"{env_id}.zip")
    return float(evaluate_policy(model, env, n_eval_episodes=50)[0])


def zoo_run(library: str, env_id: str, seed: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--algo", "ppo_lstm", "--env", env_id, "--seed", str(seed), "--eval-freq", "-1", "-f", folder]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "rl_zoo3.train", *flags, *PLUGIN_FLAGS[library]], check=True, capture_output=True
        )
        seconds = time.perf_counter() - start
        score = final_return(library, env_id, Path(folder) / "ppo_lstm" / f"{env_id}_1")
    return {"library": library, "env": env_id, "seed": seed, "seconds": round(seconds, 1), "return": round(score, 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=PLUGIN_FLAGS, default=list(PLUGIN_FLAGS))
    parser.add_argument("--envs", nargs="+", default=["CartPoleNoVel-v1", "PendulumNoVel-v1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    for env_id in args.envs:
        for library in args.libraries:
            for seed in args.seeds:
                line = json.dumps(zoo_run(library, env_id, seed))
                print(line, flush=True)
                with RESULTS.open("a") as results:
                    print(line, file=results)
