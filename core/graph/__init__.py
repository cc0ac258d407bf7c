"""Graphs of primitives: tracing, gradients, loops and rewrites."""
