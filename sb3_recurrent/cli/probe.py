"""Does the agent use its memory, and how far back? Measure its return when it may remember only its last k steps."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from sb3_recurrent import probe_memory, trace
from sb3_recurrent.analysis.playing import MAX_STEPS
from sb3_recurrent.cli.arguments import (
    add_max_steps,
    add_playing_arguments,
    add_run_arguments,
    command_parser,
    whole_above_0,
    whole_number,
)
from sb3_recurrent.cli.runs import Run
from sb3_recurrent.extras import require
from sb3_recurrent.vec_env.seeding import first_evaluation_seed


def main(argv: Sequence[str]) -> None:
    examples = ["--env CueRecall-v0 -o probe.png", "logs/ppo_lstm/NBack-v0_1 --horizons 1 2 3 --trace episode.png"]
    parser = command_parser("probe", "[RUN]", __doc__, examples)
    add = parser.add_argument
    add("-k", "--horizons", nargs="+", type=whole_number, metavar="K", help="the values of k (default: search for the least)")
    add("--n-episodes", "--episodes", type=whole_above_0, default=50, metavar="N", help="for each k (default: 50)")
    add("--n-envs", type=whole_above_0, default=25, metavar="N", help="environments side by side (default: 25)")
    add("--trial-length", type=whole_above_0, metavar="N", help="episodes in a row (default: 1; 50 if memory spans episodes)")
    add_max_steps(parser, MAX_STEPS)
    add("-o", "--output", type=Path, metavar="FILE", help="also draw the table, as .png, .svg or .pdf")
    add("--trace", type=Path, metavar="FILE", help="also draw one episode: observations, probabilities, values and states")
    add("--names", nargs="+", metavar="NAME", help="for --trace: a name for each column of the observation")
    add_run_arguments(parser)
    add_playing_arguments(parser)
    args = parser.parse_args(argv)
    if args.names and not args.trace:
        parser.error("--names labels the picture of --trace. Give that too.")

    if args.output or args.trace:
        require("matplotlib", "plot")  # Fail now rather than after the long probe.
    run = Run(args)
    with closing(run.make_env(min(args.n_envs, args.n_episodes))) as env:
        model = run.load_model()
        options = {"deterministic": run.is_deterministic, "max_steps": args.max_steps}
        probe = probe_memory(
            model, env, args.horizons, args.n_episodes, seed=args.seed, trial_length=args.trial_length, **options
        )
        print(probe)
        if args.output:
            probe.plot(args.output)
            print(f"Wrote {args.output}")
        if args.trace:
            seed = first_evaluation_seed(args.seed)  # The probe's first episode.
            trace(model, env, args.trial_length or 1, seed=seed, names=args.names, **options).plot(args.trace)
            print(f"Wrote {args.trace}")
