"""The README and the manual are true: their samples run, their commands parse, and their table of metrics is whole."""

import argparse
import ast
import importlib
import inspect
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from sb3_recurrent import EvalCallback, RecurrentA2C, RecurrentACKTR, RecurrentPPO, RecurrentSAC, RecurrentTRPO, export_onnx
from sb3_recurrent.cli import main
from sb3_recurrent.policies.options import MEMORY_OPTIONS
from tests.test_examples import cut_short

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
TESTED_ALONE = ("docs/index.md", "docs/guide.md")
# A program and its arguments, without the `python`, `torchrun` or shell loop around them.
COMMAND = re.compile(r"(?<!\S)(sb3[-_]recurrent|rl_zoo3\.\w+|examples/\S+\.py|examples\.benchmarks)( [^;#\n]*)")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def samples(page, language):
    """Each fenced block, after as many empty lines as precede it, so that a traceback points into the page."""
    text = text_of(page)
    blocks = re.finditer(rf"^```(?:{language})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def run_samples(page):
    names = {"__name__": "__main__"}
    for sample in samples(page, "python"):
        exec(compile(sample, ROOT / page, "exec"), names)


@pytest.fixture(autouse=True)
def in_a_copy_of_the_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The command adds the working folder.


def test_the_quick_start_trains_an_agent_that_remembers(capsys):
    run_samples("docs/index.md")
    assert capsys.readouterr().out == "20 of 20 right\n"


@pytest.mark.filterwarnings("ignore:.*never comes due")  # In a run that is cut short.
@pytest.mark.filterwarnings("error::UserWarning:__main__|sb3_recurrent|stable_baselines3|gymnasium")
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "python") and page not in TESTED_ALONE])
def test_a_pages_python_runs_from_the_top_without_a_warning(page, monkeypatch):
    cut_short(monkeypatch)
    run_samples(page)


def test_the_sample_for_parallel_games_trains_every_player(monkeypatch):
    # SuperSuit imports it to resize images, which this sample does not. It has no wheel for every Python, so it is left out.
    monkeypatch.setitem(sys.modules, "tinyscaler", ModuleType("tinyscaler"))
    cut_short(monkeypatch)
    (sample,) = samples("docs/games.md", "py")
    exec(sample, names := {})
    assert names["model"].n_envs == 16 and {episode["l"] for episode in names["model"].ep_info_buffer} == {15}


def test_the_guides_sample_plays_an_exported_agent(capsys):
    importlib.import_module("examples.inventory")
    export_onnx(RecurrentPPO.auto("Inventory-v0", n_envs=1, policy_kwargs={"memory": "none"}), "inventory.onnx")
    run_samples("docs/guide.md")
    assert re.fullmatch(r"Return: -[\d,]+\n", capsys.readouterr().out)


def test_the_sample_entry_trains_the_memory_that_it_names(monkeypatch):
    cut_short(monkeypatch)
    (entry,) = samples("docs/command.md", "yaml")
    Path("tasks.yml").write_text(entry)
    (line,) = (line for line in commands("docs/command.md") if "tasks.yml" in line)
    assert main(shlex.split(line)[1:]) == 0
    model = RecurrentPPO.load("logs/ppo_lstm/CueRecall-v0_1/CueRecall-v0.zip")
    assert (model.policy_kwargs["memory"], model.n_steps) == ("gru", 64)


def commands(page):
    """Those that have options, from shell blocks and from inline code without a placeholder such as ENV."""
    inline = [code for code in re.findall(r"`([^`\n]+)`", text_of(page)) if not re.search(r" [A-Z]+( |$)", code)]
    found = COMMAND.findall("\n".join([*samples(page, "sh|bash"), *inline]).replace("\\\n", ""))
    return [(program + arguments).strip().replace("$seed", "0") for program, arguments in found if " -" in arguments]


class Parsed(BaseException):
    """Ends a program once it has accepted its command line. No `except Exception` catches it."""


@pytest.mark.filterwarnings("ignore:.* found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page)}))
def test_a_command_is_accepted_by_its_programs_own_parser(line, monkeypatch):
    program, *arguments = shlex.split(line)
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        options = parse_args(parser, *args)
        if "command" in options:  # The subcommand's parser is still to come.
            return options
        raise Parsed(options)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [program, *arguments])
    with pytest.raises(Parsed) as parsed:
        if program.endswith(".py"):
            monkeypatch.syspath_prepend(Path(program).parent)
            runpy.run_path(program, run_name="__main__")
        else:
            runpy.run_module(program.replace("-", "_"), run_name="__main__")
    if isinstance(env := getattr(parsed.value.args[0], "env", None), str):
        for module in getattr(parsed.value.args[0], "gym_packages", None) or []:
            importlib.import_module(module)
        assert env in gym.registry


class Succeeding(gym.Wrapper):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"is_success": True}


REWARD_LOSS = {"policy_kwargs": {"predict_reward": True}}


class KeyCollector(Logger):
    def __init__(self):
        super().__init__(folder=None, output_formats=[])
        self.keys = set()

    def record(self, key, *_, **__):
        if not key.startswith("diagnosis/"):  # Another page lists these.
            self.keys.add(key)

    record_mean = record


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (RecurrentPPO, {"critic_learning_rate": 1e-3, "clip_range_vf": 1.0, **REWARD_LOSS}),
        (RecurrentA2C, {"critic_learning_rate": 1e-3, **REWARD_LOSS}),
        (RecurrentTRPO, {"cg_max_steps": 1}),
        (RecurrentSAC, {"learning_starts": 1, "train_freq": 4, "batch_size": 4}),
        (RecurrentACKTR, {"critic_learning_rate": 0.1, **REWARD_LOSS}),
    ],
)
def test_the_reference_lists_exactly_the_metrics_that_are_logged(algorithm, options):
    def short_pendulum():
        return Succeeding(gym.make("Pendulum-v1", max_episode_steps=3))

    is_on_policy = algorithm is not RecurrentSAC
    if is_on_policy:
        options = options | {"n_steps": 8, "normalize_value": True, "gae_lambda": "auto"}
    model = algorithm("MlpLstmPolicy", short_pendulum(), **options)
    model.set_logger(logger := KeyCollector())
    model.learn(8, EvalCallback(make_vec_env(short_pendulum), eval_freq=8, verbose=0), log_interval=1)

    table = text_of("docs/metrics.md")
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| `")]
    names = {"All", algorithm.__name__.removeprefix("Recurrent"), "On-policy" if is_on_policy else "All"}
    assert logger.keys == {
        key for keys, by in rows if names & set(re.findall(r"[\w-]+", by)) for key in re.findall("`(.+?)`", keys)
    }


def test_the_tables_of_arguments_have_the_signatures_defaults():
    def defaults_in(text):
        return {name: ast.literal_eval(value) for name, value in re.findall(r"^\| `(\w+)` \| `?([^|`]+)`? \|", text, re.M)}

    def defaults_of(function):
        parameters = inspect.signature(function).parameters.values()
        return {it.name: it.default for it in parameters if it.default is not it.empty and not it.name.startswith("_")}

    section = text_of("docs/arguments.md").split("## The constructor")[1].split("\n## ")[0]
    as_in_sb3 = re.findall(r"`(\w+)`", section.rpartition("|")[2])
    assert defaults_in(section) == {name: it for name, it in defaults_of(RecurrentPPO).items() if name not in as_in_sb3}
    as_for_ppo = {"stats_window_size", "tensorboard_log", "policy_kwargs", "verbose", "seed", "device"}
    assert defaults_in(text_of("docs/sac.md")) == {
        key: it for key, it in defaults_of(RecurrentSAC).items() if key not in as_for_ppo
    }
    assert [name for name in MEMORY_OPTIONS if f"`{name}`" not in text_of("docs/arguments.md")] == []


def test_the_readme_links_to_every_page_and_only_to_what_exists():
    """MkDocs checks the manual's own links."""
    links = re.findall(r'(?:\]\(|src=")(?!https:)([^)"#]+)#?([^)"]*)', text_of("README.md"))
    assert set(PAGES[1:]) <= {path for path, _ in links}
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
