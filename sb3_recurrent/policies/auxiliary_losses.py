"""Auxiliary losses: further terms that teach the actor's hidden layers something besides acting."""

from collections.abc import Sequence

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

    Each option of a discrete action has a prediction of its own. A continuous action counts only as a constant.

    Args:
        is_continuous: For each entry of an action's code, whether it belongs to a continuous action.
    """

    name, fields = "reward", ("rewards",)
    _continuous_entries: Sequence[int] = ()

    def __init__(self, latent_size: int, is_continuous: list[bool]) -> None:
        super().__init__()
        self._continuous_entries = [entry for entry, is_so in enumerate(is_continuous) if is_so]
        self.moments = RunningMoments(())
        self.linear = nn.Linear(latent_size, len(is_continuous))
        nn.init.orthogonal_(self.linear.weight, gain=0.1)
        nn.init.zeros_(self.linear.bias)

    def forward(self, latent: Tensor, action_codes: Tensor, batch: SequenceBatch) -> Tensor:
        if self._continuous_entries:
            action_codes = action_codes.index_fill(1, action_codes.new_tensor(self._continuous_entries).long(), 1)
        predicted = (self.linear(latent) * action_codes).sum(1)
        return functional.huber_loss(predicted, self.moments(batch.rewards), delta=_HUBER_DELTA)
