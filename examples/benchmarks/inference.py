"""CPU time for one step: sb3-contrib's `predict`, ours, `Agent.act` and onnxruntime, on the same weights."""

import runpy
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sb3_contrib
import torch

from sb3_recurrent import Agent, RecurrentPPO, export_onnx

OnnxAgent = runpy.run_path(str(Path(__file__).parents[1] / "onnx_inference.py"))["OnnxAgent"]
N_ROUNDS, N_CALLS = 9, 300


def steppers(hidden_size: int, folder: Path) -> dict[str, Callable[[], Any]]:
    peer = sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy", "CartPoleHiddenVelocity-v0", policy_kwargs={"lstm_hidden_size": hidden_size}, seed=0, device="cpu"
    )
    peer.save(folder / "peer.zip")
    model = RecurrentPPO.load(folder / "peer.zip", device="cpu")
    export_onnx(model, folder / "agent.onnx")
    agent, exported = Agent(model), OnnxAgent(str(folder / "agent.onnx"))
    obs, start = np.array([[0.1, -0.02]], np.float32), np.array([False])
    _, state = peer.predict(obs)
    return {
        "sb3-contrib predict": lambda: peer.predict(obs, state, start, deterministic=True),
        "sb3_recurrent predict": lambda: model.predict(obs, state, start, deterministic=True),
        "Agent.act": lambda: agent.act(obs),
        "onnxruntime": lambda: exported.act(obs, start),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for hidden_size in 64, 256:
        with tempfile.TemporaryDirectory() as folder:
            steps = steppers(hidden_size, Path(folder))
        # Taking turns spreads any change in the machine's speed over all of them.
        seconds = [
            [timeit.timeit(step, timer=time.process_time, number=N_CALLS) for step in steps.values()] for _ in range(N_ROUNDS)
        ]
        for name, median in zip(steps, np.median(seconds, axis=0), strict=True):
            print(f"LSTM of {hidden_size:>3}  {name:<22} {1e6 * median / N_CALLS:6.1f} microseconds a step")
