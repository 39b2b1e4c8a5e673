"""What Python's server for new processes imports once, so that its workers share the time and the RAM that this takes."""

import os

import numpy as np
import stable_baselines3  # noqa: F401
import torch

# Or all that the server starts, the workers of SB3's `SubprocVecEnv` too, would draw the same numbers.
os.register_at_fork(after_in_child=np.random.seed)
os.register_at_fork(after_in_child=torch.seed)
