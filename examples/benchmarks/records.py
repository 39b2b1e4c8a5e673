"""The results files: one for each suite, with a line of JSON for each run or timing."""

import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import psutil
import torch

ROOT = Path(__file__).parents[2]
RESULTS = Path(__file__).with_name("results")
Record = dict[str, Any]


class Records:
    """The records in one folder. Each new one is marked with the commit and the machine that made it."""

    def __init__(self, folder: Path = RESULTS) -> None:
        self.folder = folder

    def read(self, suite: str) -> list[Record]:
        path = self.folder / f"{suite}.jsonl"
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []

    def add(self, suite: str, record: Record) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{suite}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")


def origin() -> Record:
    """Return the commit, with a `+` if the code differs from it, and the machine."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    is_changed = git("status", "--porcelain", "--", "sb3_recurrent", "examples/benchmarks/*.py")
    commit = (git("rev-parse", "--short", "HEAD") or "unknown") + ("+" if is_changed else "")
    cpuinfo = Path("/proc/cpuinfo").read_text() if psutil.LINUX else ""
    processor = cpuinfo.partition("model name")[2].partition("\n")[0].strip("\t: ") or platform.machine()
    gpu = f" and {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return {"commit": commit, "machine": f"{psutil.cpu_count()} cores of {processor}{gpu}"}
