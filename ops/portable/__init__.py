"""The ops in plain PyTorch, for devices without Triton.

Each file is the twin of the one of its name in kernels/, which describes the arguments that they share. Where there
is no file, the portable form is the stock op of reference.py.
"""
