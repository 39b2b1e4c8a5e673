"""Write a trained agent as one ONNX file, with the run's observation normalisation built in."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_recurrent import export_onnx
from sb3_recurrent.cli.arguments import add_run_arguments, command_parser
from sb3_recurrent.cli.runs import Run
from sb3_recurrent.cli.trust import listed
from sb3_recurrent.extras import require


def main(argv: Sequence[str]) -> None:
    examples = ["--env CartPoleHiddenVelocity-v0 -o agent.onnx", "model.zip --vec-normalize statistics.pkl"]
    parser = command_parser("export", "[RUN]", __doc__, examples)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the file to write (default: beside the model)")
    parser.add_argument("--channels-first", action="store_true", help="take images as [n_envs, channels, height, width]")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions, from a further input `noise`")
    add_run_arguments(parser)
    args = parser.parse_args(argv)

    onnx, run = require("onnx", "onnx"), Run(args)
    path = args.output or run.model_path.with_suffix(".onnx")
    if path.resolve() == run.model_path.resolve():
        raise ValueError(f"--output would overwrite the model itself, {path}.")
    statistics = run.statistics()
    normalizer: Any = statistics.normalizer if statistics else False if args.no_normalize else None
    channels_last = False if args.channels_first else None
    export_onnx(run.load_model(), path, normalizer, deterministic=not args.stochastic, channels_last=channels_last)
    print(f"Wrote {path}" + (f", with the statistics of {statistics.source}" if statistics else ""))
    graph = onnx.load(path).graph
    for direction, ports in ("input", graph.input), ("output", graph.output):
        for port in ports:
            tensor = port.type.tensor_type
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            print(f"  {direction:<7}{port.name}: {onnx.TensorProto.DataType.Name(tensor.elem_type)} [{shape}]")
    has_wrappers_statistics = statistics and not run.settings.hyperparams.get("normalize")
    wrappers = _wrappers(run.settings.hyperparams, ("NormalizeObservation", "VecNormalize") if has_wrappers_statistics else ())
    if wrappers:
        print("These wrappers of the run are not in the file. Do what they do, to observations and to actions, yourself:")
        print("\n".join(f"  {wrapper}" for wrapper in wrappers))


def _wrappers(hyperparams: dict[str, Any], built_in: tuple[str, ...]) -> list[str]:
    """Describe each of an entry's wrappers, from the environment outwards, except those whose names are `built_in`."""
    described = []
    for key in "env_wrapper", "vec_env_wrapper":
        for item in listed(hyperparams, key):
            for wrapper, arguments in item.items() if isinstance(item, dict) else [(item, None)]:
                text = ", ".join(f"{name}={value!r}" for name, value in (arguments or {}).items())
                if str(wrapper).rpartition(".")[2] not in built_in:
                    described.append(f"{key}: {wrapper}({text})")
    if n_frames := hyperparams.get("frame_stack"):
        described.append(f"frame_stack: VecFrameStack(n_stack={n_frames}), of observations with any discrete parts one-hot")
    return described
