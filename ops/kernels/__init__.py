"""The Triton kernels and their launchers, imported on first use.

In the launchers' docstrings, images are (N, C, H, W), and P = N × H × W is their number of pixels. A convolution has
I inputs and O outputs. "Half" is fp16 or bf16, and "float" is either of those or fp32. Gradients have the shape and
type of what they belong to. A custom op cannot return None, so a result that was not asked for is an empty tensor.
"""
