"""Auxiliary losses: further terms that teach the actor's hidden layers something besides acting."""

from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.running_moments import RunningMoments

_HUBER_DELTA = 10.0  # In deviations. A rare reward is many of them, and must count nearly in full.


class AuxiliaryLoss(nn.Module):
    """One that a policy holds as an attribute adds its term to each `Evaluation`. It is logged as `train/{name}_loss`."""

    name: str
    fields: tuple[str, ...] = ()
    """Those that it reads. A batch without them, such as one of demonstrations, gets no term."""

    def forward(self, latent: Tensor, action_codes: Tensor, batch: SequenceBatch) -> Tensor:
        """Return the loss, given the actor's last hidden layer `[N, F]` and the codes `[N, C]` of the batch's actions."""
        raise NotImplementedError


def auxiliary_losses_of(policy: nn.Module) -> list[AuxiliaryLoss]:
    losses = [module for module in policy.children() if isinstance(module, AuxiliaryLoss)]
    if len({loss.name for loss in losses}) < len(losses):
        raise ValueError(f"Give each auxiliary loss a `name` of its own. They are {[loss.name for loss in losses]}.")
    return losses


class RewardPredictor(AuxiliaryLoss):
    """Predicts the standardised reward from the actor's last hidden layer and the action.

    The policy gradient says only whether an action was better than expected, mixed with the noise of all later steps. The
    reward is an exact target, so the memory learns much sooner what it must keep.
    """

    name, fields = "reward", ("rewards",)

    def __init__(self, latent_size: int, action_code_size: int) -> None:
        super().__init__()
        self.moments = RunningMoments(())
        self.linear = nn.Linear(latent_size, action_code_size)
        nn.init.orthogonal_(self.linear.weight, gain=0.1)
        nn.init.zeros_(self.linear.bias)

    def forward(self, latent: Tensor, action_codes: Tensor, batch: SequenceBatch) -> Tensor:
        predicted = (self.linear(latent) * action_codes).sum(1)
        return functional.huber_loss(predicted, self.moments(batch.rewards), delta=_HUBER_DELTA)
