"""What the commands' parsers share."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from sb3_recurrent import checks

PROGRAM = "sb3-recurrent"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def command_parser(name: str, operands: str, description: str | None, examples: list[str]) -> Parser:
    prog = f"{PROGRAM} {name}"
    epilog = "\n".join(["examples:", *(f"  {prog} {example}" for example in examples)])
    return Parser(prog=prog, usage=f"{prog} {operands} [OPTIONS]", description=description, epilog=epilog)


class KeyValues(argparse.Action):
    """rl-zoo's `KEY:VALUE` pairs. A value is Python, as there; or else text, so that `lin_0.001` needs no inner quotes."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, *_: Any, **__: Any
    ) -> None:
        import rl_zoo3.utils

        from sb3_recurrent.cli.values import merged

        pairs = dict(getattr(namespace, self.dest) or {})
        for pair in values:
            key, colon, text = pair.partition(":")
            if not (colon and key.isidentifier()):
                raise argparse.ArgumentError(self, f"expected KEY:VALUE, such as gamma:0.98, but got {pair!r}")
            try:
                value = eval(text, dict(vars(rl_zoo3.utils)))
            except Exception:
                value = {"true": True, "false": False}.get(text, text)
            if self.dest == "hyperparams" and inspect.isfunction(value):
                value = text  # The run's YAML files could not hold a lambda. The entry evaluates it.
            if pairs.get(key) == {} and value:  # Merged, the two would keep the keys that the first removes.
                raise argparse.ArgumentError(
                    self, f"{key}:{{}} cannot be followed by {pair!r}. Change the entry in a --conf-file"
                )
            pairs[key] = merged(key, pairs.get(key), value)
        setattr(namespace, self.dest, pairs)


def whole_number(text: str, low: int = 0) -> int:
    """Parse a whole number for argparse, written as `100000` or `1e5`."""
    try:
        return checks.count("it", text, low)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {low}, got {text!r}") from None


def whole_above_0(text: str) -> int:
    return whole_number(text, low=1)


def add_run_arguments(parser: Parser, several: bool = False) -> None:
    """Add the arguments that choose a trained model: its path, or rl-zoo's flags."""
    add = parser.add_argument_group("which model").add_argument
    nargs = "*" if several else "?"
    add("run", nargs=nargs, metavar="RUN", help="a run's folder or a model's .zip; without it, --env's latest run")
    add("--env", help="environment id (default: the run's own, or CartPole-v1)")
    add("--algo", help="algorithm (default: the run's or the zip's own, or ppo_lstm)")
    add("-f", "--folder", default="logs", help="the folder that `train` logged to (default: logs)")
    add("--exp-id", type=int, default=0, metavar="N", help="the run's number (default: 0, the latest; -1: no run folder)")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules of yours that the run needs")
    add("--device", default="auto", help="cpu, cuda, ... (default: auto, the faster one)")
    add_allow_code(parser)
    add = _one_of(parser, "which of its files (default: the final model)")
    add("--load-best", action="store_true", help="the model with the best evaluation")
    add("--load-checkpoint", type=whole_number, metavar="STEPS", help="the checkpoint after this many steps")
    add("--load-last-checkpoint", action="store_true", help="the latest checkpoint")
    add = _one_of(parser, "which statistics (default: the model's own)")
    add("--vec-normalize", type=Path, metavar="FILE", help="a file that `VecNormalize.save` wrote")
    add("--no-normalize", action="store_true", help="none")


def add_allow_code(parser: Parser) -> None:
    parser.add_argument("--allow-code", action="store_true", help="let the files of a run or model that you trust run code")


def add_max_steps(parser: Parser, default: int) -> None:
    text = f"where an episode is cut off; for a task that never ends (default: {default}, with a warning)"
    parser.add_argument("--max-steps", type=whole_above_0, metavar="N", help=text)


def add_playing_arguments(parser: Parser) -> None:
    add = parser.add_argument_group("how to play").add_argument
    add("--env-kwargs", nargs="+", action=KeyValues, metavar="KEY:VALUE", help="changes to the run's environment arguments")
    add("--seed", type=whole_number, default=0, help="random seed (default: 0)")
    add("--deterministic", action="store_true", help="only take the likeliest actions (usual, except in Atari and MiniGrid)")
    add("--stochastic", action="store_true", help="only sample the actions")
    add("--num-threads", type=int, default=-1, metavar="N", help="threads for torch (default: its own choice)")


def _one_of(parser: Parser, title: str) -> Callable[..., argparse.Action]:
    """Return the `add_argument` of a new group of flags that exclude each other."""
    return parser.add_argument_group(title).add_mutually_exclusive_group().add_argument
