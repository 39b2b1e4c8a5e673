"""Run an exported agent with onnxruntime and NumPy: no torch, no Stable-Baselines3, no sb3_recurrent.

sb3-recurrent train --env CartPoleHiddenVelocity-v0
sb3-recurrent export --env CartPoleHiddenVelocity-v0 --output agent.onnx
python examples/onnx_inference.py agent.onnx
"""

import argparse
import json

import numpy as np
import onnxruntime


def numpy_type(port: onnxruntime.NodeArg) -> np.dtype:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)


class OnnxAgent:
    """Carries the state of `n_envs` environments between calls of an exported file."""

    def __init__(self, path: str, n_envs: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # One step is too small to share out.
        self.session = onnxruntime.InferenceSession(path, options)
        ports = {port.name: port for port in self.session.get_inputs()}
        self.state = {}
        for index, values in enumerate(json.loads(self.session.get_modelmeta().custom_metadata_map["initial_state"])):
            port = ports[f"state_{index}"]
            shape = [n_envs if size == "n_envs" else size for size in port.shape]
            self.state[port.name] = np.full(shape, values, numpy_type(port))
        self.obs_type = numpy_type(ports["obs"])

    def act(self, obs: np.ndarray, episode_start: np.ndarray | bool) -> np.ndarray:
        """Return the actions for a batch of `n_envs` observations."""
        obs, episode_start = np.asarray(obs, self.obs_type), np.full(len(obs), episode_start, bool)
        action, *state = self.session.run(None, {"obs": obs, "episode_start": episode_start, **self.state})
        self.state = dict(zip(self.state, state, strict=True))
        return action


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
