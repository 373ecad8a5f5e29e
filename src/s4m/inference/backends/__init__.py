"""The libraries that run a network: ONNX Runtime on a CPU, and PyTorch in training and on a GPU."""
