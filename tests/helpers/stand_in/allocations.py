"""A GPU's memory. Addresses are never used twice, so a stale one is always caught."""

import bisect
import ctypes
import mmap
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvfp4._core.sizes import round_up

from tests.helpers.stand_in.rules import require

# Hardly any other number lies among the addresses that start here, so pointers can be found in any struct.
_FIRST_ADDRESS = 0x1DE5 << 48
_GUARD_BYTES = 1 << 20
_CONTEXT_BYTES = 500 << 20
_SMALL_UNIT = 512
_MAP_NORESERVE = 0x4000


@dataclass(eq=False)
class Block:
    """Small allocations share one of the chip's allocation units."""

    used: int = 0


@dataclass(eq=False)
class Allocation:
    address: int
    nbytes: int
    block: Block | None
    is_live: bool = True
    backing: mmap.mmap | None = None  # which is made at the first use


class Memory:
    """With `hides_frees`, the reported free memory never rises, as under WSL2."""

    def __init__(self, chip, hides_frees):
        self._chip, self._hides_frees = chip, hides_frees
        self.free = self.reported = self.least_free = chip.memory_bytes - _CONTEXT_BYTES
        self._next, self._addresses, self._allocations, self._blocks = _FIRST_ADDRESS, [], [], []
        self._pinned = {}

    def take(self, nbytes):
        """Raises MemoryError if so many are not free."""
        if nbytes > self.free:
            raise MemoryError
        self.free -= nbytes
        self.least_free = min(self.least_free, self.free)
        self.reported = min(self.reported, self.free)

    def give_back(self, nbytes):
        self.free += nbytes
        if not self._hides_frees:
            self.reported = self.free

    def leave_free(self, nbytes):
        """Another program takes all the rest, or gives some back."""
        self.free = self.reported = self.least_free = nbytes

    def allocate(self, nbytes):
        unit, block = self._chip.allocation_unit, None
        if nbytes > unit // 2:
            self.take(round_up(nbytes, unit))
        else:
            size = round_up(nbytes, _SMALL_UNIT)
            block = next((each for each in self._blocks if each.used + size <= unit), None)
            if block is None:
                self.take(unit)
                self._blocks.append(block := Block())
            block.used += size
        allocation = Allocation(self._next, nbytes, block)
        self._next += round_up(nbytes, _SMALL_UNIT) + _GUARD_BYTES
        self._allocations.append(allocation)
        self._addresses.append(allocation.address)
        return allocation.address

    def release(self, address):
        allocation = self.find(address)
        require(address == allocation.address, "{:#x} is freed, and is not the start of an allocation", address)
        allocation.is_live, allocation.backing = False, None
        if block := allocation.block:
            block.used -= round_up(allocation.nbytes, _SMALL_UNIT)
            if not block.used:
                self._blocks.remove(block)
                self.give_back(self._chip.allocation_unit)
        else:
            self.give_back(round_up(allocation.nbytes, self._chip.allocation_unit))

    def find(self, address, nbytes=1):
        at = bisect.bisect(self._addresses, address) - 1
        require(at >= 0, "{:#x} is not an address on the GPU", address)
        found = self._allocations[at]
        require(found.is_live, "{:#x} has been freed", address)
        is_inside = address + nbytes <= found.address + found.nbytes
        require(is_inside, "{} bytes at {:#x} go past the end of an allocation", nbytes, address)
        return found

    def pointed_to(self, data):
        """The allocations that any pointers in these bytes lie in. Each must be live."""
        words = memoryview(data).cast("B")[: len(data) // 8 * 8].cast("Q")
        return [self.find(word) for word in words if _FIRST_ADDRESS <= word < self._next]

    def bytes_at(self, address, nbytes):
        found = self.find(address, nbytes)
        if found.backing is None:
            found.backing = _untouched(found.nbytes)
        return np.frombuffer(found.backing, np.uint8, nbytes, address - found.address)

    def value_at(self, address, kind):
        return kind.from_buffer(self.bytes_at(address, ctypes.sizeof(kind)))

    def pin(self, nbytes):
        if self._chip.is_integrated:
            self.take(nbytes)
        backing = _untouched(nbytes)
        address = np.frombuffer(backing, np.uint8).ctypes.data
        self._pinned[address] = backing
        return address

    def unpin(self, address):
        require(address in self._pinned, "{:#x} is freed, and is not pinned memory", address)
        nbytes = len(self._pinned.pop(address))
        if self._chip.is_integrated:
            self.give_back(nbytes)

    def is_pinned(self, address, nbytes=1):
        return any(start <= address <= start + len(each) - nbytes for start, each in list(self._pinned.items()))


def is_in_a_mapped_file(address):
    for start, end, inode in re.findall(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+)", Path("/proc/self/maps").read_text(), re.M):
        if int(start, 16) <= address < int(end, 16):
            return inode != "0"
    return False


def _untouched(nbytes):
    """It takes none of the host's memory until it is written."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
