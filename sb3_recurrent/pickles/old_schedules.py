"""The schedules that SB3 and rl-zoo once pickled as functions, rebuilt without running their bytecode."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_recurrent.pickles.limits import NeedsCode
from sb3_recurrent.pickles.recipes import Call

_MODULES = ("stable_baselines3.common.utils", "rl_zoo3.utils", "utils.utils")


def rebuilt_schedule(function: Call, build: Callable[[Any], Any]) -> Any:
    """Return today's equal of a function that cloudpickle stored, from its name and the numbers in its closure."""
    slots = function.state[1].fields()
    maker = slots["__qualname__"].partition(".")[0]
    if slots["__module__"] in _MODULES and slots["__closure__"]:
        *_, free_variables, _ = function.arguments[0].arguments
        contents = [build(cell.arguments[0]) for cell in slots["__closure__"]]
        closure = dict(zip(build(free_variables), contents, strict=True))
        if maker == "get_schedule_fn":
            return FloatSchedule(closure["value_schedule"])
        if maker == "constant_fn":
            return ConstantSchedule(closure["val"])
        if maker == "get_linear_fn":
            return LinearSchedule(**closure)
        if maker == "linear_schedule" and len(contents) == 1:
            return LinearSchedule(contents[0], 0.0, 1.0)
    raise NeedsCode(f"the function `{slots['__qualname__']}`")
