"""Fast recurrent agents for Stable-Baselines3.

Importing the package registers its tasks. The other names, which __init__.pyi lists, are imported on first use, since they
need torch, which takes seconds that neither a task nor `sb3-recurrent --help` should wait.
"""

import lazy_loader

from sb3_recurrent import envs, moved  # noqa: F401

moved.keep_importable()

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
