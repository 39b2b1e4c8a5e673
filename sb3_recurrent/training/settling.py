"""Lowering the learning rate while there is little left to learn."""

import statistics
from typing import Any

_N_LATEST, _FADE = 9, 0.97
_LEAST_SHARE = 0.03


def settled_share(size: float, seen: dict[str, Any]) -> float:
    """Return how much of the learning rate a rollout deserves whose advantages have this deviation.

    Once every episode succeeds, the advantages are only the critic's small errors. Normalised, they would move the policy as
    far as a real signal does, and it would wander until it fails. So the rate falls in proportion while they are under half
    of their recent peak. A size counts towards the peak only if most of the latest rollouts have it, which a glitch does not.

    Args:
        seen: The `"latest"` sizes and the `"peak"`. The model saves this dict, so it changes in place.
    """
    latest = seen["latest"] = [*seen.get("latest", [0.0] * _N_LATEST)[1:], size]
    peak = seen["peak"] = max(statistics.median(latest), _FADE * seen.get("peak", 0.0))
    return 1.0 if 2 * size >= peak else max(2 * size / peak, _LEAST_SHARE)
