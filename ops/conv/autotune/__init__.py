"""Chooses which layers run as fused convolutions, and with which tiles. See docs/design/kernels.md."""
