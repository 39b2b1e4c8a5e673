"""The suite that says where training spends its time."""

import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from examples.benchmarks.records import Record
from examples.benchmarks.rounds import Options, chosen_workloads
from examples.benchmarks.workloads import build
from sb3_recurrent import RecurrentPPO, RNNStates
from sb3_recurrent.fast.optimizers import CompiledStep
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.training import gradient_steps


def breakdown(options: Options) -> Iterator[Record]:
    """Each part's percentage of the time, and the arithmetic's percentage of torch's best rate on large matrices."""
    square = torch.randn(1024, 1024)
    peak = 2 * 1024**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=50))
    for name, workload in chosen_workloads(options).items():
        model = build(RecurrentPPO, workload).learn(1)
        spent = time_parts(model, options.seconds)
        total, update = spent.pop("total"), spent.pop("update")
        spent["rest of collection"] = total - update - spent["environment"]
        spent["rest of update"] = update - spent["network and loss"] - spent["optimizer"]
        spent["arithmetic"] = flops_per_step(model) * (model.num_timesteps - workload.rollout_size) / peak
        for part in "environment", "rest of collection", "network and loss", "optimizer", "rest of update", "arithmetic":
            figures = {"value": 100 * spent[part] / total, "peak_gflops": round(peak / 1e9)}
            yield {"task": name, "learner": part, "settings": workload.describe()} | figures


def time_parts(model: RecurrentPPO, seconds: float) -> Counter[str]:
    """Train for about so long, and return the seconds that each part took."""
    spent: Counter[str] = Counter()
    parts = {
        "total": [(model, "learn")],
        "environment": [(model.env, "step")],
        "update": [(model, "train")],
        "network and loss": [(model.learner, "evaluate"), (torch.Tensor, "backward")],
        "optimizer": [
            (gradient_steps, "compiled_step"),
            *((CompiledStep, name) for name in ("renew", "gradient_norm", "take")),
        ],
    }

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[part] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for part, places in parts.items():
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, timed(getattr(owner, name), part)))
        while spent["total"] < seconds:
            model.learn(1, reset_num_timesteps=False)
    return spent


def flops_per_step(model: RecurrentPPO) -> float:
    """Count products and convolutions: one forward pass to act, then a forward and a backward pass in each epoch."""
    policy = model.policy
    obs, _ = policy.obs_to_tensor(model.observation_space.sample())
    states = RNNStates(
        *(tuple(part.requires_grad_(part.is_floating_point()) for part in state) for state in policy.initial_states(1))
    )
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # The counter misses its LSTM.
    with FlopCounterMode(display=False) as counter, without_onednn:
        decision = policy.act(obs, states, None, policy.draw_noise(1, torch.Generator()) if model.use_sde else Noise())
        forward = counter.get_total_flops()
        (decision.values + decision.log_probs).sum().backward()
    return forward + model.n_epochs * counter.get_total_flops()
