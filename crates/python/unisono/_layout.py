"""Makes new arrays like a given one, in its own library."""

import array
import sys
from dataclasses import dataclass
from math import prod
from typing import Any


@dataclass(frozen=True)
class Layout:
    """It can be pickled, so one rank can describe its array to the others."""

    sample: Any
    """An empty array of the same library and type."""
    row: tuple[int, ...] = ()
    """The axes that stay when the array grows or shrinks in memory, the slowest first."""
    is_fortran: bool = False

    def empty(self, length: int, device: str) -> Any:
        """Whole rows if `length` elements make those, and otherwise one axis."""
        row = prod(self.row)
        shape = (length // row, *self.row) if row and length % row == 0 else (length,)
        if isinstance(self.sample, bytearray):
            return bytearray(length)
        if isinstance(self.sample, array.array):
            return array.array(self.sample.typecode, bytes(length * self.sample.itemsize))
        if hasattr(self.sample, "new_empty"):
            return self.sample.new_empty(shape, device=device)
        # NumPy passes the call on to CuPy.
        made = sys.modules["numpy"].empty_like(self.sample, shape=shape)
        return made.T if self.is_fortran else made


def layout_of(like: Any) -> Layout:
    if isinstance(like, bytes | bytearray):
        return Layout(bytearray())
    if isinstance(like, array.array):
        return Layout(array.array(like.typecode))
    if hasattr(like, "new_empty"):
        return Layout(like.new_empty(0, device="cpu"), tuple(like.shape[1:]))
    if hasattr(like, "flags"):
        plain = in_c_order(like)
        return Layout(sys.modules["numpy"].empty_like(like, shape=0), plain.shape[1:], plain is not like)
    raise TypeError(f"an output like a {type(like).__name__} cannot be allocated; pass one")


def in_c_order(like: Any) -> Any:
    """The transpose of an array in Fortran's order, which has the same memory. Anything else stays as it is."""
    flags = getattr(like, "flags", None)
    return like.T if getattr(flags, "f_contiguous", False) and not like.flags.c_contiguous else like
