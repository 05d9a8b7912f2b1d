"""A replica of PyTorch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), which has pools for each stream."""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator

from autofit.sizes import MIB, round_up

# The allocator's own constants.
ROUNDING = 512
SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
MEDIUM_REQUEST = 10 * MIB
MEDIUM_SEGMENT = 20 * MIB
LARGE_ROUNDING = 2 * MIB
# An expandable segment reserves addresses for more than any card holds.
_EXPANSE = 2**44


class OutOfMemory(Exception):
    pass


class Block:
    __slots__ = ("address", "after", "before", "free", "mapped", "pool", "size")

    def __init__(self, address: int, size: int, pool: int, mapped: bool = True) -> None:
        self.address, self.size, self.pool, self.mapped = address, size, pool, mapped
        self.free = True
        self.before: Block | None = None
        self.after: Block | None = None

    def split(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return the rest."""
        rest = Block(self.address + size, self.size - size, self.pool, self.mapped)
        rest.before, rest.after = self, self.after
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def join_next(self) -> None:
        assert self.after is not None
        self.size, self.after = self.size + self.after.size, self.after.after
        if self.after is not None:
            self.after.before = self


def by_age() -> Iterator[int]:
    """Addresses that put the segments in the order in which they were made."""
    return itertools.count(0, _EXPANSE)


class CachingAllocator:
    def __init__(self, cap_bytes: int | None = None, addresses: Iterator[int] | None = None) -> None:
        """`addresses` stands in for cudaMalloc. Without it they fall, as the driver's mostly do."""
        self.cap_bytes = cap_bytes
        self.allocated_bytes = self.reserved_bytes = self.retries = 0
        self._addresses = addresses
        self._lowest = 2**62
        # Free blocks by size and then address. Each stream has an even pool for large ones and an odd for small.
        self._pools: dict[int, list[tuple[int, int, Block]]] = defaultdict(list)

    def allocate(self, size: int, stream: int = 0) -> Block:
        size += -size % ROUNDING
        pool = 2 * stream + (size <= SMALL_REQUEST)
        if (block := self._best_fit(size, pool)) is None:
            block = self._grow(size, pool) or self._grow_after_a_retry(size, pool)
            self._take(block)
        if self._should_split(block, size):
            self._put(block.split(size))
        block.free = False
        self.allocated_bytes += block.size
        return block

    def _grow_after_a_retry(self, size: int, pool: int) -> Block:
        self.retries += 1
        self.empty_cache()
        if (block := self._grow(size, pool)) is None:
            raise OutOfMemory
        return block

    def claim(self, block: Block, address: int, size: int) -> Block:
        """Allocate just this part of a free block."""
        block = self._cut_out(block, address - block.address, size)
        block.free = False
        self.allocated_bytes += size
        return block

    def _cut_out(self, block: Block, offset: int, size: int) -> Block:
        """Take this part of a free block out of its pool, and leave the rest there."""
        self._take(block)
        if offset:
            head, block = block, block.split(offset)
            self._put(head)
        if block.size > size:
            self._put(block.split(size))
        return block

    def free(self, block: Block) -> None:
        self.allocated_bytes -= block.size
        block.free = True
        self._put(self._merge(block))

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            for _, _, block in list(pool):
                if block.before is None and block.after is None:
                    self._take(block)
                    self.reserved_bytes -= block.size

    def add_segment(self, address: int, size: int, pool: int) -> Block:
        block = Block(address, size, pool)
        self.reserved_bytes += size
        self._put(block)
        return block

    def _best_fit(self, size: int, pool: int) -> Block | None:
        """It is taken out of its pool."""
        free = self._pools[pool]
        index = bisect_left(free, (size,))
        return free.pop(index)[2] if index < len(free) else None

    def _should_split(self, block: Block, size: int) -> bool:
        return block.size - size >= ROUNDING if block.pool % 2 else block.size - size > SMALL_REQUEST

    def _grow(self, size: int, pool: int) -> Block | None:
        if pool % 2:
            size = SMALL_SEGMENT
        elif size < MEDIUM_REQUEST:
            size = MEDIUM_SEGMENT
        else:
            size = round_up(size, LARGE_ROUNDING)
        if not self._has_room(size):
            return None
        self._lowest -= size
        return self.add_segment(
            self._lowest if self._addresses is None else next(self._addresses), size, pool
        )

    def _has_room(self, size: int) -> bool:
        return self.cap_bytes is None or self.reserved_bytes + size <= self.cap_bytes

    def _merge(self, block: Block) -> Block:
        """Join a free block, which is in no pool, with its free neighbours."""
        after, before = block.after, block.before
        if after is not None and after.free and after.mapped == block.mapped:
            self._take(after)
            block.join_next()
        if before is not None and before.free and before.mapped == block.mapped:
            self._take(before)
            before.join_next()
            return before
        return block

    def _put(self, block: Block) -> None:
        if block.mapped:
            insort(self._pools[block.pool], (block.size, block.address, block))

    def _take(self, block: Block) -> None:
        if block.mapped:
            pool = self._pools[block.pool]
            del pool[bisect_left(pool, (block.size, block.address))]


class ExpandableAllocator(CachingAllocator):
    """With expandable_segments: one range of addresses per pool, mapped and unmapped by the page."""

    def __init__(self, cap_bytes: int | None = None) -> None:
        super().__init__(cap_bytes)
        self._heads: dict[int, Block] = {}

    def _should_split(self, block: Block, size: int) -> bool:
        return block.size - size >= ROUNDING

    def _best_fit(self, size: int, pool: int) -> Block | None:
        """A block that could grow counts at the size that it could reach, so it is taken last."""
        free = self._pools[pool]
        index = bisect_left(free, (size,))
        while index + 1 < len(free) and _reach(free[index + 1][2]) < _reach(free[index][2]):
            index += 1
        return free.pop(index)[2] if index < len(free) else None

    def _grow(self, size: int, pool: int) -> Block | None:
        """Map pages into the lowest run of free and unmapped addresses that is long enough."""
        start = block = self._heads.setdefault(pool, Block(pool * _EXPANSE, _EXPANSE, pool, mapped=False))
        while not (block.free and block.address + block.size - start.address >= size):
            assert block.after is not None
            start, block = start if block.free else block.after, block.after
        page = SMALL_SEGMENT if pool % 2 else MEDIUM_SEGMENT
        end = round_up(start.address % _EXPANSE + size, page) + pool * _EXPANSE
        gaps = [gap for gap in _run(start, block) if not gap.mapped]
        if not self._has_room(sum(min(gap.size, end - gap.address) for gap in gaps)):
            return None
        for gap in gaps:
            if gap.address + gap.size > end:
                gap.split(end - gap.address)
            gap.mapped = True
            self.reserved_bytes += gap.size
            start = self._merge(gap)
            self._put(start)
        return start

    def empty_cache(self) -> None:
        for number, pool in self._pools.items():
            page = SMALL_SEGMENT if number % 2 else MEDIUM_SEGMENT
            for _, address, block in list(pool):
                lead = -(address % _EXPANSE) % page
                whole = (block.size - lead) // page * page
                if whole <= 0:
                    continue
                block = self._cut_out(block, lead, whole)
                block.mapped = False
                self.reserved_bytes -= whole
                self._merge(block)


def _reach(block: Block) -> int:
    return block.size + (block.after.size if block.after is not None and not block.after.mapped else 0)


def _run(first: Block, last: Block) -> list[Block]:
    blocks = [first]
    while blocks[-1] is not last:
        assert blocks[-1].after is not None
        blocks.append(blocks[-1].after)
    return blocks
