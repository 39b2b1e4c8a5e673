"""Python's own unpickler is the reference for what is allowed. What is refused must leave no trace."""

import argparse
import enum
import os
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from torch import nn

from sb3_recurrent.pickles import classes, limits
from sb3_recurrent.pickles.allow_list import read_pickle
from sb3_recurrent.pickles.limits import NeedsCode, OverLimit


@dataclass
class Sizes:
    hidden: int
    names: tuple


class Pair(NamedTuple):
    low: int
    high: int


class Options:
    def __init__(self):
        self.width = 3

    def __repr__(self):
        return f"Options({vars(self)})"


class Mode(enum.Enum):
    FAST = "fast"


class Angle(spaces.Box):
    pass


class Recorder(nn.Module):
    """A module of the program's that must not be built with a file's arguments."""

    def __init__(self, folder):
        super().__init__()
        os.mkdir(folder)


class Calls:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


VALUES = [
    [None, True, -3, 2**70, 0.5, "é", b"\xff", b"", (), (1,), (1, 2, 3, 4), {1: {2}}, frozenset([1]), slice(1, None)],
    [OrderedDict(b=1, a=2), deque([1], maxlen=2), deque([1]), Path("a/b")],
    [range(1, 9, 2), 1j, date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=timezone(timedelta(hours=1))), nn.init.orthogonal_],
    [np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)), np.arange(6.0)[::2], np.zeros((0, 2), bool)],
    [np.float32(0.1), np.array(["ab", "c"]), np.array([{"a": 1}, None]), np.dtype("f4"), np.float32],
    [torch.arange(6.0).reshape(2, 3)[:, 1:], nn.Parameter(torch.ones(1)), torch.float16, torch.device("cpu"), torch.Size([2])],
    [spaces.Dict(b=spaces.Box(0, 1, (2,), seed=0), a=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]))],
    [spaces.MultiDiscrete([2, 3], start=[1, 0]), Angle(0, 6, (1,), seed=0)],
    [Sizes(4, ("a",)), Mode.FAST, argparse.Namespace(rate=0.1), FloatSchedule(LinearSchedule(1, 0, 0.5))],
    [nn.ReLU, FlattenExtractor, torch.optim.AdamW, partial(nn.GELU, approximate="tanh")],
    [Pair(1, 2), Options(), nn.functional.relu, nn.functional.gelu, torch.tanh, partial(torch.optim.Adam, betas=(0.8, 0.9))],
]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("values", VALUES, ids=lambda values: type(values[0]).__name__)
def test_allowed_values_are_those_that_pickle_gives(values, protocol):
    pickled = pickle.dumps(values, protocol)
    ours, theirs = read_pickle(pickled), pickle.loads(pickled)
    assert list(map(type, ours)) == list(map(type, theirs))
    assert repr(ours).replace(", dtype='>i2'", ", dtype=int16") == repr(theirs).replace(", dtype='>i2'", ", dtype=int16")


def test_counts_and_a_random_generator_go_on_where_they_were():
    generator = np.random.default_rng(0)
    generator.random()
    visits, letters, copy = read_pickle(pickle.dumps((defaultdict(int, a=2), Counter("aab"), generator)))
    assert (visits["a"], visits["b"], letters["a"], letters["c"], copy.random()) == (2, 0, 2, 0, generator.random())


def test_a_random_state_goes_on_where_it_was_unless_that_is_nowhere():
    generator = np.random.RandomState(0)
    generator.normal()  # It keeps the second of a pair.
    assert read_pickle(pickle.dumps(generator)).normal(size=3).tolist() == generator.normal(size=3).tolist()
    maker, arguments, state = generator.__reduce__()
    state["state"]["pos"] = 625
    with pytest.raises(ValueError, match="impossible position"):
        read_pickle(pickle.dumps(Calls(maker, arguments, state)))


def test_a_range_counts_as_all_its_numbers():
    with pytest.raises(OverLimit):
        read_pickle(pickle.dumps(range(10**12)))


def test_a_module_keeps_its_weights_and_what_they_share(monkeypatch):
    restore = nn.Module.__setstate__
    monkeypatch.setattr(nn.Module, "__setstate__", lambda *args: restore(*args))  # As torch's compiler replaces it.
    module, x = nn.Sequential(nn.Linear(2, 2), nn.LSTM(2, 2)), torch.ones(1, 2)
    copy, shared = read_pickle(pickle.dumps((module, module[0].weight)))
    assert torch.equal(copy(x)[0], module(x)[0])
    assert shared is copy[0].weight


def test_no_class_is_called_or_changed_for_a_file(tmp_path):
    folder = str(tmp_path / "trace")
    for value in [
        Calls(os.mkdir, (folder,)),
        Calls(Recorder, (folder,)),
        Calls(getattr, (nn.ReLU, "forward")),
        Calls(bytearray, (10**12,)),
        partial(os.mkdir, folder),
        partial(Recorder, folder),
        partial(Recorder, [folder]),
        Calls(Options, (folder,)),
        pickle._Framer(None),  # An object with methods.
        torch.load,
        torch.from_file,
        {"features_extractor_class": Recorder, "features_extractor_kwargs": {"folder": folder}},
        {"optimizer_class": FlattenExtractor},
        torch.fx.GraphModule,
        Sizes,
        np.zeros(1, [("a", object)]),
    ]:
        with pytest.raises(NeedsCode):
            read_pickle(pickle.dumps(value))
    with pytest.raises(ValueError, match="BUILD"):  # To pickle, this says `ReLU.planted = 1`.
        read_pickle(b"ctorch.nn.modules.activation\nReLU\nN}Vplanted\nK\x01s\x86b.")
    assert not os.path.exists(folder) and not hasattr(nn.ReLU, "planted")


def test_no_module_is_imported_for_a_file(tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("from torch import nn\nclass Exotic(nn.Module): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NeedsCode, match=r"`never_imported\.Exotic`.*import or define it first"):
        read_pickle(b"cnever_imported\nExotic\n.")
    assert "never_imported" not in sys.modules


def test_a_class_from_another_process_is_found_only_if_its_name_is_clear(monkeypatch):
    def script_class(name, module="__main__"):
        return type(name, (nn.Module,), {"__module__": module})

    first = script_class("Wavy")
    pickled = cloudpickle.dumps(first)
    second = script_class("Wavy", "a_module")
    assert read_pickle(pickled) is first
    monkeypatch.setattr(classes, "_PICKLED_HERE", {})
    with pytest.raises(NeedsCode, match="a name that 2 of this program's classes have"):
        read_pickle(pickled)
    first.__name__ = "Gone"
    assert read_pickle(pickled) is second
    with pytest.raises(NeedsCode, match="does not have"):
        read_pickle(b"c__main__\nGELU\n.")
    with pytest.raises(NeedsCode, match="does not have"):  # Nor is a script's `Namespace` that of `argparse`.
        read_pickle(b"c__main__\nNamespace\n)\x81.")


def test_a_small_pickle_cannot_make_much(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**20)
    doubled, content = (), bytes(2**16)
    for _ in range(40):
        doubled = doubled, doubled
    arrays = [Calls(np._core.numeric._frombuffer, (content, np.dtype("u1"), (2**16,), "C")) for _ in range(20)]
    for value in doubled, arrays, torch.ones(1).expand(10**6):
        with pytest.raises(OverLimit, match="allow_code=True"):
            read_pickle(pickle.dumps(value))
