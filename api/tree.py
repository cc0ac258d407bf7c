"""Nested lists, tuples and dicts."""

from lamella.core.tree import flatten, map_structure, pack_sequence_as

__all__ = ["flatten", "map_structure", "pack_sequence_as"]
