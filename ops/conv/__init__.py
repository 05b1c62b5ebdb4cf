"""Convolutions with their BatchNorm folded in, the bottleneck that is built from them, and its tuner."""
