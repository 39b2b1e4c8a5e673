"""An auxiliary loss of the user's own."""

import numpy as np
import pytest
import torch
from torch import nn

from sb3_recurrent import RecurrentA2C, RecurrentActorCriticPolicy, RecurrentPPO
from sb3_recurrent.policies import AuxiliaryLoss
from tests.scripted import collected, small_model, weights


class MeanReward(AuxiliaryLoss):
    """Its gradient is the batch's mean reward."""

    name, fields = "own", ("rewards",)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(2.0))

    def forward(self, latent, action_codes, batch):
        return self.weight * batch.rewards.mean()


def model_with(*losses, **settings):
    class Policy(RecurrentActorCriticPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            for index, loss in enumerate(losses):
                setattr(self, f"loss_{index}", loss)

    options = {"optimizer_class": torch.optim.SGD}
    return small_model(policy=Policy, policy_kwargs=options, learning_rate=0.1, max_grad_norm=1e6, **settings)


@pytest.mark.parametrize(
    "settings", [{"algorithm": RecurrentPPO, "n_epochs": 1, "batch_size": 36}, {"algorithm": RecurrentA2C}]
)
def test_it_is_added_and_logged(settings):
    loss = MeanReward()
    model = model_with(loss, **settings).learn(1, log_interval=None)
    mean_reward = np.mean([step[3] for env in model.env.envs for step in env.log])
    assert model.logger.name_to_value["train/own_loss"] == pytest.approx(2 * mean_reward, abs=1e-6)
    assert loss.weight.item() == pytest.approx(2 - 0.1 * mean_reward, abs=1e-6)


def test_it_may_change_the_hidden_layer_in_place():
    class Rectified(AuxiliaryLoss):
        name = "own"

        def __init__(self, inplace):
            super().__init__()
            self.activation = nn.ReLU(inplace)

        def forward(self, latent, action_codes, batch):
            return self.activation(latent).mean()

    assert torch.equal(*(weights(model_with(Rectified(inplace)).learn(1)) for inplace in (False, True)))


def test_one_that_never_gets_its_fields_is_named():
    loss = MeanReward()
    loss.fields = ("reward",)
    with pytest.warns(UserWarning, match=r"`own` has no effect.*\['reward'\]"):
        model_with(loss).learn(1)


def test_two_of_one_name_are_refused():
    with pytest.raises(ValueError, match="a `name` of its own"):
        collected(model_with(MeanReward(), MeanReward()))
