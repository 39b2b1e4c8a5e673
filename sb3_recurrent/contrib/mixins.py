"""The parents that give our model, policy and buffer what scripts expect of sb3-contrib's."""

from sb3_recurrent.contrib.buffers import ContribBuffer as ContribBuffer
from sb3_recurrent.contrib.methods import ContribMethods as ContribMethods
from sb3_recurrent.contrib.models import ContribModel as ContribModel
