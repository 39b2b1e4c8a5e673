"""Play a trained agent, ours or sb3-contrib's, and print its returns. It takes the flags of rl-zoo's `enjoy`."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from tqdm import trange

from sb3_recurrent.cli.arguments import Parser, add_playing_arguments, add_run_arguments, command_parser, whole_above_0
from sb3_recurrent.cli.intervals import figure
from sb3_recurrent.cli.runs import Episode, Player, Run
from sb3_recurrent.extras import require
from sb3_recurrent.vec_env.seeding import seed_for_evaluation

_figure = partial(figure, decimals=2, separator="")
_MOST_FRAMES_A_SECOND = 25  # Browsers slow much faster GIFs down.
_N_COLOURS = 64


def _parser() -> Parser:
    examples = [
        "--env CartPoleHiddenVelocity-v0",
        "logs/ppo_lstm/CartPoleHiddenVelocity-v0_1 --load-best -n 200 --gif out.gif",
    ]
    parser = command_parser("enjoy", "[RUN]", __doc__, examples)
    add = parser.add_argument
    add("-n", "--n-timesteps", type=whole_above_0, default=1000, metavar="N", help="steps to play (default: 1000)")
    add("--n-envs", type=whole_above_0, default=1, metavar="N", help="environments side by side (default: 1)")
    add("--no-render", action="store_true", help="open no window")
    add("--gif", type=Path, metavar="FILE", help="record a GIF instead of opening a window; needs no display")
    add("--gif-width", type=whole_above_0, metavar="PIXELS", help="scale the GIF to this width")
    add("--reward-log", metavar="FOLDER", help="write Monitor's files there")
    add("--norm-reward", action="store_true", help="report rewards as VecNormalize scaled them")
    add("--verbose", type=int, default=1, help="0: print no returns (default: 1)")
    add("-P", "--progress", action="store_true", help="show a progress bar")
    add("--custom-objects", action="store_true", help="has no effect: saved schedules are always left out")
    add_run_arguments(parser)
    add_playing_arguments(parser)
    return parser


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    run = Run(args)
    with closing(_make_env(run, args)) as env:
        player = Player(run, env)
        seed_for_evaluation(env, args.seed)
        recorder = GifRecorder(env, args.gif_width) if args.gif else None
        episodes = _play(player, args, recorder.capture if recorder else lambda: None)
    if args.verbose > 0:
        _summarize(episodes, args.n_timesteps)
    if recorder:
        recorder.save(args.gif)
        print(f"Wrote {args.gif} ({args.gif.stat().st_size / 1000:.0f} kB)")


def _make_env(run: Run, args: argparse.Namespace) -> VecEnv:
    try:
        return run.make_env(args.n_envs, _render_mode(args), args.reward_log or None)
    except TypeError as error:
        if "unexpected keyword argument 'render_mode'" not in str(error):
            raise
        raise ValueError(
            f"{run.env_id} cannot be drawn. Give it a `render_mode` argument and a `render()` method, or play it with "
            "--no-render and no --gif. `probe --trace FILE` draws an episode of any environment."
        ) from error


def _render_mode(args: argparse.Namespace) -> str | None:
    if args.gif:
        return "rgb_array"
    if args.no_render:
        return None
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        print("There is no display, so nothing is shown. Use --gif FILE to record the agent.")
        return None
    return "human"  # In this mode an environment draws itself at every step.


def _play(player: Player, args: argparse.Namespace, capture: Callable[[], None]) -> list[Episode]:
    """Play, and return the episodes that ended."""
    episodes = []
    steps = trange(args.n_timesteps) if args.progress else range(args.n_timesteps)
    with suppress(KeyboardInterrupt):
        for _, ended in zip(steps, player.steps(capture), strict=False):
            for episode in ended:
                episodes.append(episode._replace(score=episode.total) if args.norm_reward else episode)
                if args.verbose > 0:
                    print(f"Episode {len(episodes)}: return {_figure(episodes[-1].score)}, length {episode.length}")
    return episodes


def _summarize(episodes: list[Episode], n_steps: int) -> None:
    if not episodes:
        print(f"No episode ended within {n_steps} steps. Play more with -n; or if none ever ends, use `evaluate --max-steps`.")
        return
    print("+/- is the standard deviation of the episodes. `evaluate` gives a 95% interval for the mean.")
    print(f"{len(episodes)} episodes")  # From here on the words are the zoo's, since scripts read them.
    for label, field in ("Mean reward", "score"), ("Mean episode length", "length"):
        values = [getattr(episode, field) for episode in episodes]
        print(f"{label}: {_figure(np.mean(values))} +/- {_figure(np.std(values))}")
    if successes := [episode.is_success for episode in episodes if episode.is_success is not None]:
        print(f"Success rate: {np.mean(successes):.2%}")


class GifRecorder:
    def __init__(self, env: VecEnv, width: int | None) -> None:
        self._pillow, self._env, self._width = require("PIL.Image", "zoo"), env, width
        for driver in "SDL_VIDEODRIVER", "SDL_AUDIODRIVER":  # So that pygame looks for neither a screen nor a sound card.
            os.environ.setdefault(driver, "dummy")
        steps_a_second: Any = env.get_attr("metadata", 0)[0].get("render_fps") or _MOST_FRAMES_A_SECOND
        self._stride = math.ceil(steps_a_second / _MOST_FRAMES_A_SECOND)
        self._milliseconds = 1000 * self._stride / steps_a_second
        self._n_steps = 0
        self._frames: list[Any] = []

    def capture(self) -> None:
        """Record a frame if one is due. Call it at every step."""
        if self._n_steps % self._stride == 0:
            self._frames.append(self._frame())
        self._n_steps += 1

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        first, *others = self._frames
        first.save(path, "GIF", save_all=True, append_images=others, duration=self._milliseconds, loop=0)

    def _frame(self) -> Any:
        pictures = self._env.get_images()
        if not all(isinstance(picture, np.ndarray) for picture in pictures):
            raise ValueError("--gif needs an environment whose `render()` returns a picture with `render_mode='rgb_array'`.")
        image = self._pillow.fromarray(np.hstack([np.asarray(picture, np.uint8) for picture in pictures])).convert("RGB")
        if self._width:
            height = max(1, round(image.height * self._width / image.width))
            image = image.resize((self._width, height), self._pillow.Resampling.BOX)
        return image.quantize(_N_COLOURS, dither=self._pillow.Dither.NONE)
