"""Understanding a model: what it does at each step, how far back it remembers, and how it learnt."""

from sb3_recurrent.analysis.curves import plot_learning_curves
from sb3_recurrent.analysis.probe import MemoryProbe, probe_memory
from sb3_recurrent.analysis.tracing import Trace, trace

__all__ = ["MemoryProbe", "Trace", "plot_learning_curves", "probe_memory", "trace"]
