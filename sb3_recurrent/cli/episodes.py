"""Playing a run's model, for `enjoy` and `evaluate`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.checks import warn_user
from sb3_recurrent.cli.runs import Run
from sb3_recurrent.deploy.models import had_normalized_observations
from sb3_recurrent.vec_env.masks import read_masks
from sb3_recurrent.vec_env.playing import play
from sb3_recurrent.vec_env.seeding import seed_for_evaluation


class Episode(NamedTuple):
    env_index: int
    score: float
    """The return, in the environment's own rewards."""
    total: float
    """The sum of the rewards as the wrappers passed them on."""
    length: int
    is_success: Any


class Player:
    """A run's model in its environments. It carries the memory's state and the action masks."""

    def __init__(self, run: Run, env: VecEnv) -> None:
        self.model = run.load_model(env)
        self.env: VecEnv = self.model.get_env()
        self._is_deterministic, self._is_atari = run.is_deterministic, run.is_atari
        has_normalizer = unwrap_vec_normalize(env) or env.has_attr("obs_rms")
        if had_normalized_observations(self.model) and not has_normalizer:
            raise ValueError(
                f"{run.model_path} was trained under `VecNormalize`, and has no copy of the statistics. "
                "Name their file with --vec-normalize, or give --no-normalize."
            )

    def steps(self, before_step: Callable[[], None] = lambda: None) -> Iterator[list[Episode]]:
        """Reset the environments and the memory, then yield at each step the episodes that it ended."""
        state, has_masks = None, getattr(self.model.policy, "requires_masks", False)

        def act(obs: Any, starts: np.ndarray) -> np.ndarray:
            nonlocal state
            before_step()
            masks = {"action_masks": read_masks(self.env)} if has_masks else {}
            actions, state = self.model.predict(obs, state, starts, self._is_deterministic, **masks)
            return actions

        self._totals = totals = np.zeros(self.env.num_envs)
        lengths = np.zeros(self.env.num_envs, dtype=int)
        for outcome in play(self.env, act):
            totals += outcome.rewards
            lengths += 1
            ended = []
            for index in np.flatnonzero(outcome.dones):
                # `Monitor` knows the true score and a lost Atari life from a lost game, but not where a wrapper cuts in.
                if "episode" not in (info := outcome.infos[index]) and self._is_atari:
                    continue
                logged = info.get("episode", {"r": totals[index], "l": lengths[index]})
                ended.append(Episode(int(index), logged["r"], totals[index], logged["l"], info.get("is_success")))
                totals[index] = lengths[index] = 0
            yield ended

    def returns(self, seed: int, first: int, n_in_a_row: int, max_steps: int) -> np.ndarray:
        """Return each environment's mean return over `n_in_a_row` episodes. Environment `e` begins with number `first + e`."""
        seed_for_evaluation(self.env, seed, first)
        scores: list[list[float]] = [[] for _ in range(self.env.num_envs)]
        for ended in itertools.islice(self.steps(), max_steps):
            for episode in ended:
                scores[episode.env_index].append(episode.score)
            if min(map(len, scores)) >= n_in_a_row:
                break
        else:
            warn_user(f"Some episodes were cut off after {max_steps:,} steps, with their return so far.")
        return np.array([np.mean([*own, so_far][:n_in_a_row]) for own, so_far in zip(scores, self._totals, strict=True)])
