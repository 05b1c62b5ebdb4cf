"""The ops in plain PyTorch, for devices without Triton. Each file matches the one of its name in kernels/."""
