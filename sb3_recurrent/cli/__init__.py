"""The `sb3-recurrent` command. Each subcommand is a module here with a `main(argv)`, imported only when it is asked for."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from multiprocessing import resource_tracker
from typing import Any

import gymnasium as gym

from sb3_recurrent import __version__
from sb3_recurrent.cli.arguments import PROGRAM, Parser
from sb3_recurrent.cli.helper_processes import start_elsewhere
from sb3_recurrent.cli.signals import Terminated
from sb3_recurrent.extras import require

_COMMANDS = {
    "train": "train an agent from a YAML entry, or search for hyperparameters",
    "compare": "train with memory, without, and with stacked frames, to see whether memory helps",
    "evaluate": "measure trained agents' mean returns, with 95% intervals",
    "enjoy": "watch a trained agent, or record a GIF of it",
    "plot": "draw learning curves, with mean and band over seeds",
    "export": "write a trained agent as one ONNX file",
    "probe": "measure how far back a trained agent remembers",
}
# SB3 and rl-zoo report bad input with `assert`.
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, AssertionError, MemoryError, gym.error.Error)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, or 1 after an error, or 128 plus a signal's number; a wrong command line exits with 2."""
    args = _parser().parse_args(argv)
    arguments = [argument for argument in args.arguments if argument != "--traceback"]  # The flag may also come last.
    shows_traceback = args.traceback or arguments != args.arguments
    try:
        with warnings.catch_warnings():
            if not shows_traceback:
                warnings.showwarning = _show_warning
            start_elsewhere(resource_tracker.ensure_running)  # On macOS a progress bar's lock needs it.
            if args.command != "plot":  # The others import the zoo at once.
                require("rl_zoo3", "zoo")
            importlib.import_module(f"{__name__}.{args.command}").main(arguments)
    except Terminated as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if shows_traceback:
            raise
        print(f"{PROGRAM} {args.command}: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> Parser:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    parser = Parser(
        prog=PROGRAM,
        usage=f"{PROGRAM} [--traceback] COMMAND [OPTIONS]",
        description=f"Train, understand and deploy agents with memory.\n\ncommands:\n{commands}",
        epilog=f"`{PROGRAM} COMMAND --help` lists a command's options. To begin:\n  {PROGRAM} train --env CueRecall-v0",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error arose, instead of one line")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS).required = False
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, _USER_ERRORS) and str(error):
        message = _one_line(error).replace("`allow_code=True`", "--allow-code")
        message = message.replace("with its `env_kwargs`", "with its --env-kwargs")
        return message.replace("import or define it first", "name its module with --gym-packages")
    return f"{type(error).__name__}: {_one_line(error)} (--traceback shows where)"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"{PROGRAM}: warning: {_one_line(message)}", file=sys.stderr)


def _one_line(message: object) -> str:
    return " ".join(str(message).split())
