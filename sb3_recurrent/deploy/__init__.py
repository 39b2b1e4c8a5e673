"""Using a trained model: in Python with `Agent`, anywhere else through ONNX."""

from sb3_recurrent.deploy.agent import Agent
from sb3_recurrent.deploy.export import export_onnx

__all__ = ["Agent", "export_onnx"]
