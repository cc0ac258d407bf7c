"""Renders kernels to CUDA C, and replays a whole step as one CUDA graph."""
