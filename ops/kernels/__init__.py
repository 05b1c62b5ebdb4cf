"""Triton kernels and their launchers. Imported only when one is about to run."""
