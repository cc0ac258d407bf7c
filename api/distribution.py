"""Data-parallel training on MPI."""

from lamella.models.distribution import DataParallel, distribution, initialize, list_devices, set_distribution

__all__ = ["DataParallel", "distribution", "initialize", "list_devices", "set_distribution"]
