"""Install the last commit as a user would, from a wheel and from a git URL, and use it away from the checkout.

Each install gets a temporary environment with the newest dependencies, so this takes some minutes and is not part of CI.
torch alone has the version in requirements-dev.txt; pip's own settings, such as PIP_EXTRA_INDEX_URL, choose its build.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "sb3_recurrent"

TRAIN = """
import sys, warnings
import sb3_recurrent
assert sb3_recurrent.__file__.startswith(sys.prefix), sb3_recurrent.__file__
warnings.filterwarnings("error", ".*numba")  # Otherwise torch would stand in for kernels that do not compile.
model = sb3_recurrent.RecurrentPPO("MlpLstmPolicy", "CueRecall-v0", n_steps=64, batch_size=64).learn(128)
model.save("model")
"""
LOAD = """
import gymnasium
from sb3_recurrent import RecurrentPPO, export_onnx, trace
model, env = RecurrentPPO.load("model"), gymnasium.make("CueRecall-v0")
"""
PLOT = """
from stable_baselines3.common.monitor import Monitor
from sb3_recurrent.analysis import plot_learning_curves
trace(model, Monitor(env, "episodes/"), 3).plot("trace.png")
plot_learning_curves({"CueRecall": {"LSTM": ["episodes"]}}, "curves.png", window=1)
"""
EXPORT = """
export_onnx(model, "model.onnx")
import onnxruntime
onnxruntime.InferenceSession("model.onnx")
"""
IMPORT_BENCHMARKS = """
import importlib, pkgutil, sys
import minigrid, popgym, scipy
sys.path.append(sys.argv[1])  # Last, so that the installed package comes before the clone's.
for module in pkgutil.iter_modules([f"{sys.argv[1]}/examples/benchmarks"]):
    if not module.name.endswith("_peer"):  # skrl and PufferLib are in no extra.
        importlib.import_module(f"examples.benchmarks.{module.name}")
"""
# A shipped entry, so that the YAML is needed; and a task that pygame draws.
TASK = "--env CartPoleHiddenVelocity-v0"
TRAIN_COMMAND = ["sb3-recurrent", *f"train {TASK} -n 64 --hyperparams n_envs:2 n_steps:32 batch_size:64".split()]
ENJOY_COMMAND = ["sb3-recurrent", *f"enjoy {TASK} -n 10 --gif agent.gif".split()]
# For each extra, commands that need it and no other.
FEATURES = {
    "plot": [["python", "-c", LOAD + PLOT]],
    "onnx": [["python", "-c", LOAD + EXPORT]],
    "zoo": [TRAIN_COMMAND, ENJOY_COMMAND],
}


def run(*command: str | Path, cwd: Path, error: str | None = None) -> str:
    """The output of a command that must succeed, or else must fail with `error` in its output."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not (result.returncode and error in result.stdout if error else result.returncode == 0):
        sys.exit(f"{result.stdout}\n{shlex.join(map(str, command))}\nshould {f'fail with: {error}' if error else 'succeed'}")
    return result.stdout


class Environment:
    """A new virtual environment that has torch, and an empty folder to work in."""

    def __init__(self, folder: Path) -> None:
        self._bin, self._work = folder / "venv" / "bin", folder / "work"
        (self._work / "episodes").mkdir(parents=True)
        run(sys.executable, "-m", "venv", self._bin.parent, cwd=folder)
        self.install(next(pin for pin in (ROOT / "requirements-dev.txt").read_text().split() if pin.startswith("torch==")))

    def run(self, program: str, *arguments: str | Path, error: str | None = None) -> str:
        return run(self._bin / program, *arguments, cwd=self._work, error=error)

    def install(self, requirement: str) -> None:
        self.run("pip", "install", "--no-compile", requirement)

    def packages(self) -> set[str]:
        return {line.split("==")[0] for line in self.run("pip", "list", "--format=freeze").splitlines() if "==" in line}


def build_wheel(clone: Path, folder: Path) -> Path:
    """Build the sdist, and the wheel from that."""
    run(sys.executable, "-m", "venv", folder, cwd=clone)
    run(folder / "bin" / "pip", "install", "--no-compile", "build", cwd=clone)
    run(folder / "bin" / "python", "-m", "build", cwd=clone)
    return next(clone.glob("dist/*.whl"))


def check_contents(wheel: Path, clone: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    tracked = set(run("git", "ls-files", PACKAGE, cwd=clone).splitlines())
    if shipped != tracked:
        sys.exit(f"The wheel lacks {sorted(tracked - shipped)} and has the stray files {sorted(shipped - tracked)}.")
    print(f"wheel: holds the package's {len(tracked)} files and no other")


def check_wheel(wheel: Path, environment: Environment) -> None:
    environment.install(str(wheel))
    environment.run("python", "-c", TRAIN)
    print("wheel: trains without extras")
    bare = environment.packages()
    for extra, commands in FEATURES.items():
        environment.run(*commands[0], error=f'pip install ".[{extra}]"')
        environment.install(f"{wheel}[{extra}]")
        for command in commands:
            environment.run(*command)
        environment.run("pip", "uninstall", "--yes", *environment.packages() - bare)
        print(f"wheel: `{extra}` is asked for, and is enough")


def check_git_url(clone: Path, environment: Environment) -> None:
    environment.install(f"sb3-recurrent[benchmarks] @ git+file://localhost{clone}")  # pip 23 wants a host.
    environment.run("python", "-c", TRAIN)
    environment.run(*TRAIN_COMMAND)
    print("git URL: trains from Python and with the command")
    environment.run("python", "-c", IMPORT_BENCHMARKS, clone)
    print("git URL: `benchmarks` is enough to import the benchmarks")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        clone = folder / "clone"  # A checkout's leftovers from earlier builds could hide a missing file.
        run("git", "clone", ROOT, clone, cwd=folder)
        wheel = build_wheel(clone, folder / "builder")
        check_contents(wheel, clone)
        check_wheel(wheel, Environment(folder / "wheel"))
        check_git_url(clone, Environment(folder / "git"))


if __name__ == "__main__":
    main()
