"""Nested lists, tuples and dicts of tensors. Dicts go in key order, and None holds nothing."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import optree

Node = TypeVar("Node", bound=Hashable)

NESTED, PARTS = "lamella", "lamella.parts"
"""Where further kinds of node are registered. `take_apart` goes by the second, and all else by the first."""


def register(kind: type, split: Callable[[Any], Any], join: Callable[[Any, Any], Any], *namespaces: str) -> None:
    """Makes a class a node. `split` gives its children and a hashable rest, and `join(rest, children)` undoes that."""
    for namespace in namespaces:
        optree.register_pytree_node(kind, split, join, namespace=namespace)


def flatten(structure: Any) -> list[Any]:
    """The leaves, in order."""
    return optree.tree_leaves(structure, namespace=NESTED)


def take_apart(structure: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves, and a hashable description whose `unflatten` puts them back. Sparse tensors come apart too."""
    return optree.tree_flatten(structure, namespace=PARTS)


def with_paths(structure: Any) -> dict[tuple[Any, ...], Any]:
    """Each leaf, under the keys and positions that lead to it."""
    paths, leaves, _ = optree.tree_flatten_with_path(structure, namespace=NESTED)
    return dict(zip(paths, leaves, strict=True))


def map_structure(function: Callable[..., Any], *structures: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """The structure with `function` applied to the matching leaves of `structures`."""
    return optree.tree_map(function, *structures, is_leaf=is_leaf, namespace=NESTED)


def leaves_like(structure: Any, prefix: Any) -> list[Any]:
    """One item of `prefix` for each leaf of `structure`. None, like any leaf, stands for all that lie below it."""
    items = optree.broadcast_prefix(prefix, structure, is_leaf=lambda x: x is None)
    return list(items)


def is_numbers(value: Any) -> bool:
    """Whether it is a plain nested list of numbers, which stands for one array."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float)


def pack_sequence_as(structure: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return optree.tree_structure(structure, namespace=NESTED).unflatten(leaves)


def topological(roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Everything that `roots` reach, each after its children. Depth is not limited by recursion."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]
