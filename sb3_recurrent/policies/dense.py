"""A feature extractor of one layer."""

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count


class DenseExtractor(BaseFeaturesExtractor):
    """Flattens the observation and passes it through one layer with ReLU. Pass it as `features_extractor_class`.

    `net_arch` adds layers after the memory; this adds one before it. It suits wide, sparse observations, such as the
    one-hot code of a grid world's view.

    Args:
        features_dim: The width of the layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 64) -> None:
        if isinstance(observation_space, spaces.Dict):
            raise ValueError(
                f"`DenseExtractor` reads one array, but the observation has the parts {list(observation_space)}. Wrap the "
                "environment in `gymnasium.wrappers.FlattenObservation`."
            )
        super().__init__(observation_space, count("features_dim", features_dim))
        n_inputs = int(get_flattened_obs_dim(observation_space))
        require_capacity(16 * n_inputs * self.features_dim, torch.device("cpu"), "The layer", "Lower `features_dim`.")
        self.layer = nn.Linear(n_inputs, self.features_dim)

    def forward(self, observations: Tensor) -> Tensor:
        return self.layer(observations.flatten(1)).relu()
