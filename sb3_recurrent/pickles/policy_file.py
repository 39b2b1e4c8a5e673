"""The file of `policy.save`, which holds a policy without its algorithm."""

import io
import zipfile
from contextlib import suppress
from typing import Any

import cloudpickle
import torch

from sb3_recurrent.checks import flag
from sb3_recurrent.files import File, name_of, open_file, write_file
from sb3_recurrent.pickles.limits import Budget, NeedsCode, OverLimit
from sb3_recurrent.pickles.tensors import read_torch_file

_GSDE_OPTIONS = ("squash_output", "full_std", "use_expln")
"""In the file of a policy without gSDE, sb3-contrib writes `None` for these."""


def write_policy(file: File, arguments: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
    """In SB3's format."""
    for name, value in arguments.items():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            raise TypeError(f"The policy's `{name}` cannot be pickled ({error}), so nothing was saved.") from error
    content = io.BytesIO()
    on_cpu = {name: weight.cpu() for name, weight in weights.items()}
    torch.save({"state_dict": on_cpu, "data": arguments}, content, pickle_module=cloudpickle)
    write_file(file, content.getvalue())


def read_policy(file: File, allow_code: bool = False) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the arguments and weights in a file of `policy.save`."""
    allow_code = flag("allow_code", allow_code)
    with open_file(file) as stream:
        name = name_of(stream)
        with suppress(zipfile.BadZipFile):
            if "policy.pth" in zipfile.ZipFile(stream).namelist():
                raise ValueError(f"{name} holds a whole model. Open it with its algorithm's `load`, and take `.policy`.")
        stream.seek(0)
        try:
            if allow_code:
                saved = torch.load(stream, map_location="cpu", weights_only=False)
            else:
                saved = read_torch_file(stream.read(), name, Budget())
            unset = [name for name in _GSDE_OPTIONS if saved["data"].get(name) is None]
            return {name: value for name, value in saved["data"].items() if name not in unset}, saved["state_dict"]
        except NeedsCode as error:
            raise ValueError(f"{error.refusal(name)}.") from None
        except OverLimit:
            raise
        except Exception as error:
            if allow_code and isinstance(error, ImportError | AttributeError):
                raise ValueError(f"{name} needs code that is not there ({error}). Install or define it first.") from error
            raise ValueError(f"{name} is damaged, or was not written by `policy.save` ({error!r}).") from error
