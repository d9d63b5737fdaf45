"""A stack and a priority queue with the same interface, for use in native loops.

An item is a pytree of scalars, and the queues store each of its leaves in a buffer.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcart.kernels.primitives.loops import depend_on, read_element, write_element
from jaxcart.kernels.primitives.pytrees import allocate_buffers


class Stack[Item](NamedTuple):
    """A last-in, first-out queue, which ignores the priorities of its items."""

    items: Item
    size: Array

    @classmethod
    def allocate(cls, capacity: int, item: Item) -> Self:
        """Return an empty stack for `capacity` items like `item`."""
        return cls(allocate_buffers(capacity, item), jnp.int64(0))

    def push_item(self, item: Item, priority: Array) -> Self:
        """Return the stack with `item` on top."""
        return self._replace(items=write_element(self.items, self.size, item), size=self.size + 1)

    def get_top_item(self) -> Item:
        """Return the top item, or an arbitrary one if the stack is empty."""
        return read_element(self.items, self.size - 1)

    def pop_item(self) -> tuple[Self, Item, Array]:
        """Return the stack without its top item, that item, and an infinite priority."""
        item = self.get_top_item()
        size = depend_on(self.size - 1, *jax.tree.leaves(item))
        return self._replace(size=size), item, jnp.float64(np.inf)


class Heap[Item](NamedTuple):
    """A binary max-heap. The children of index i are 2i + 1 and 2i + 2."""

    items: Item
    priorities: Array
    size: Array

    @classmethod
    def allocate(cls, capacity: int, item: Item) -> Self:
        """Return an empty heap for `capacity` items like `item`."""
        return cls(allocate_buffers(capacity, item), jnp.zeros(capacity), jnp.int64(0))

    def push_item(self, item: Item, priority: Array) -> Self:
        """Return the heap with `item` added at `priority`."""

        def is_above_parent(carry: tuple[Self, Array]) -> Array:
            heap, index = carry
            return (index > 0) & (read_element(heap.priorities, (index - 1) >> 1) < priority)

        def move_up(carry: tuple[Self, Array]) -> tuple[Self, Array]:
            heap, index = carry
            return heap._move_entry((index - 1) >> 1, index), (index - 1) >> 1

        heap, index = lax.while_loop(is_above_parent, move_up, (self, self.size))
        return heap._write_entry(index, item, priority)._replace(size=self.size + 1)

    def pop_item(self) -> tuple[Self, Item, Array]:
        """Return the heap without the item of the highest priority, that item, and its priority."""
        size, entries = self.size - 1, (self.items, self.priorities)
        top, last = read_element(entries, 0 * size), read_element(entries, size)

        def find_higher_child(heap: Self, index: Array) -> Array:
            left = 2 * index + 1
            priorities = [read_element(heap.priorities, child) for child in (left, left + 1)]
            return left + ((left + 1 < size) & (priorities[1] > priorities[0]))

        def is_below_child(carry: tuple[Self, Array]) -> Array:
            child = find_higher_child(*carry)
            return (child < size) & (read_element(carry[0].priorities, child) > last[1])

        def move_down(carry: tuple[Self, Array]) -> tuple[Self, Array]:
            child = find_higher_child(*carry)
            return carry[0]._move_entry(child, carry[1]), child

        root = depend_on(0 * size, *jax.tree.leaves((top, last)))
        heap, index = lax.while_loop(is_below_child, move_down, (self, root))
        return heap._write_entry(index, *last)._replace(size=size), *top

    def _move_entry(self, source: Array, destination: Array) -> Self:
        """Return the heap with the entry at `source` copied to `destination`."""
        return self._write_entry(destination, *read_element((self.items, self.priorities), source))

    def _write_entry(self, index: Array, item: Item, priority: Array) -> Self:
        """Return the heap with `item` and `priority` at `index`."""
        items, priorities = write_element((self.items, self.priorities), index, (item, priority))
        return self._replace(items=items, priorities=priorities)
