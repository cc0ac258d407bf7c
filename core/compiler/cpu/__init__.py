"""Renders stages to LLVM, and runs them on a pool of threads."""
