"""Run an exported agent with onnxruntime and NumPy: no torch, no Stable-Baselines3, no sb3_recurrent.

sb3-recurrent train --env CartPoleHiddenVelocity-v0
sb3-recurrent export --env CartPoleHiddenVelocity-v0 --output agent.onnx
python examples/onnx_inference.py agent.onnx
"""

import argparse
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnxruntime


def numpy_type(port: onnxruntime.NodeArg) -> np.dtype:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)


def find(value: Any, path: str) -> Any:
    """Return the part of an observation under a path such as `arm/0`. The empty path is the whole."""
    if not path:
        return value
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        if f"{path}/".startswith(f"{key}/"):
            return find(part, path[len(f"{key}/") :])
    raise KeyError(f"The observation lacks {path!r}.")


def masks_by_path(mask: Any, paths: Collection[str], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the parts of a mixed action's mask, each of which must lie under one of `paths`."""
    if mask is None:
        return
    if path in paths:
        yield path, mask
    elif isinstance(mask, dict | tuple | list):
        for key, part in mask.items() if isinstance(mask, dict) else enumerate(mask):
            yield from masks_by_path(part, paths, f"{path}/{key}" if path else str(key))
    else:
        raise ValueError(f"The mask has a part {path!r}, but the action's discrete parts are {list(paths)}.")


def assemble(form: Any, outputs: dict[str, np.ndarray], env: int) -> Any:
    """Return one environment's action in its space's own form."""
    if isinstance(form, str):
        return outputs[form][env]
    if "dict" in form:
        return {key: assemble(part, outputs, env) for key, part in form["dict"]}
    return tuple(assemble(part, outputs, env) for part in form["tuple"])


class OnnxAgent:
    """Carries the state of `n_envs` environments between calls of an exported file. `seed` is for a file that samples."""

    def __init__(self, path: str, n_envs: int = 1, seed: int | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # One step is too small to share out.
        self.session = onnxruntime.InferenceSession(path, options)
        self.ports = {port.name: port for port in self.session.get_inputs()}
        self.n_envs, self.rng = n_envs, np.random.default_rng(seed)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.sources = json.loads(metadata.get("observation", '{"obs": {"path": ""}}'))
        self.action_form = json.loads(metadata.get("action", '"action"'))
        self.n_options = json.loads(metadata.get("action_masks", "{}"))
        self.state = {}
        for index, values in enumerate(json.loads(metadata["initial_state"])):
            port = self.ports[f"state_{index}"]
            self.state[port.name] = np.full(self.shape(port.name), values, numpy_type(port))

    def act(self, obs: Any, episode_start: np.ndarray | bool, action_masks: Any = None) -> Any:
        """Return an action for each of the `n_envs` environments.

        Args:
            obs: A list or an array with each environment's observation; or a dict with one of those for each key.
            action_masks: A list with each environment's mask, if the agent was trained with masks.
        """
        inputs = {name: self.read(name, obs) for name in self.sources}
        inputs |= self.state | {"episode_start": np.full(self.n_envs, episode_start, bool)}
        if "action_masks" in self.ports.keys() - inputs.keys():
            if action_masks is None:
                raise ValueError("This agent was trained with action masks. Pass them as `action_masks`.")
            inputs["action_masks"] = np.array([self.joined(mask) for mask in action_masks], bool)
        if "noise" in self.ports.keys() - inputs.keys():
            inputs["noise"] = self.rng.standard_normal(self.shape("noise"), np.float32)
        outputs = dict(zip([port.name for port in self.session.get_outputs()], self.session.run(None, inputs), strict=True))
        self.state = {name: outputs[f"next_{name}"] for name in self.state}
        if self.action_form == "action":
            return outputs["action"]
        return [assemble(self.action_form, outputs, env) for env in range(self.n_envs)]

    def shape(self, name: str) -> list[int]:
        return [self.n_envs if size == "n_envs" else size for size in self.ports[name].shape]

    def joined(self, mask: Any) -> np.ndarray:
        """Return a mask as one row. That of a mixed action may come by part, and a part without one has no illegal option."""
        if not isinstance(mask, dict) and (self.action_form == "action" or all(map(np.isscalar, mask))):
            return np.concatenate([np.ravel(column) for column in mask])
        parts = dict(masks_by_path(mask, self.n_options))
        rows = [parts.get(path, np.ones(n_options)) for path, n_options in self.n_options.items()]
        return np.concatenate([np.ravel(column) for row in rows for column in row])

    def read(self, name: str, obs: Any) -> np.ndarray:
        """Return one input, from the observations."""
        source, dtype = self.sources[name], numpy_type(self.ports[name])
        values = find(obs, source["path"]) if isinstance(obs, dict) else [find(one, source["path"]) for one in obs]
        if "part" not in source:
            array, shape = np.asarray(values, dtype), self.shape(name)
            if array.squeeze().shape != tuple(size for size in shape if size != 1):
                raise ValueError(f"`{name}` has the shape {array.shape}, but the file takes {tuple(shape)}.")
            return array.reshape(shape)
        part = source["part"]
        lists = [find(things, part) if source["stacked"] else [find(thing, part) for thing in things] for things in values]
        if source.get("length"):
            return np.array([len(things) for things in lists], dtype)
        padded = np.zeros(self.shape(name), dtype)
        for places, things in zip(padded, lists, strict=True):
            if len(things) > len(places):
                raise ValueError(f"`{name}` lists {len(things)} things, but the model had `max_entities={len(places)}`.")
            places[: len(things)] = np.reshape(things, (len(things), *places.shape[1:]))
        return padded


if __name__ == "__main__":
    import gymnasium as gym  # Only this demonstration needs it.

    parser = argparse.ArgumentParser(description="Play CartPole without its velocities, with an exported agent.")
    parser.add_argument("path", help="the .onnx file")
    agent, env = OnnxAgent(parser.parse_args().path), gym.make("CartPole-v1")
    for episode in range(3):
        obs, _ = env.reset(seed=episode)
        episode_start, done, total = True, False, 0.0
        while not done:
            positions = obs[None, ::2]  # A batch of one, without the velocities.
            obs, reward, terminated, truncated, _ = env.step(agent.act(positions, episode_start)[0])
            episode_start, done, total = False, terminated or truncated, total + float(reward)
        print(f"Episode {episode}: return {total:g}")
