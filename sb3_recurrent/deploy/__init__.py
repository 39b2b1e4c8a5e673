"""Using a trained model: in Python with `Agent`, anywhere else through ONNX."""
