"""A replica of PyTorch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), for one stream."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from autofit.sizes import MIB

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


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Block:
    __slots__ = ("address", "after", "before", "free", "mapped", "size", "small")

    def __init__(self, address: int, size: int, small: bool, mapped: bool = True) -> None:
        self.address, self.size, self.small, self.mapped = address, size, small, mapped
        self.free = True
        self.before: Block | None = None
        self.after: Block | None = None

    def split(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return the rest."""
        rest = Block(self.address + size, self.size - size, self.small, self.mapped)
        rest.before, rest.after = self, self.after
        if self.after is not None:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest


class CachingAllocator:
    def __init__(self, cap_bytes: int | None = None, addresses: Iterator[int] | None = None) -> None:
        """`addresses` stands in for cudaMalloc. Without it they fall, as the driver's mostly do."""
        self.cap_bytes = cap_bytes
        self.allocated_bytes = self.reserved_bytes = self.retries = 0
        self._addresses = addresses
        self._lowest = 2**62
        # The free blocks of the large and the small pool, by size and then address.
        self._pools: tuple[list[tuple[int, int, Block]], ...] = ([], [])

    def allocate(self, size: int) -> Block:
        size = round_up(size, ROUNDING)
        small = size <= SMALL_REQUEST
        block = self._best_fit(size, small) or self._grow(size, small)
        if block is None:
            self.retries += 1
            self.empty_cache()
            block = self._grow(size, small)
            if block is None:
                raise OutOfMemory
        self._take(block)
        if self._should_split(block, size):
            self._put(block.split(size))
        block.free = False
        self.allocated_bytes += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated_bytes -= block.size
        block.free = True
        self._put(self._merge(block))

    def empty_cache(self) -> None:
        for pool in self._pools:
            for _, _, block in list(pool):
                if block.before is None and block.after is None:
                    self._take(block)
                    self.reserved_bytes -= block.size

    def add_segment(self, address: int, size: int, small: bool) -> Block:
        block = Block(address, size, small)
        self.reserved_bytes += size
        self._put(block)
        return block

    def claim(self, block: Block, address: int, size: int) -> Block:
        """Allocate just this part of a free block, as when a recorded state is restored."""
        self._take(block)
        if address > block.address:
            head, block = block, block.split(address - block.address)
            self._put(head)
        if block.size > size:
            self._put(block.split(size))
        block.free = False
        self.allocated_bytes += size
        return block

    def _best_fit(self, size: int, small: bool) -> Block | None:
        pool = self._pools[small]
        index = bisect_left(pool, (size,))
        return pool[index][2] if index < len(pool) else None

    def _should_split(self, block: Block, size: int) -> bool:
        return block.size - size >= ROUNDING if block.small else block.size - size > SMALL_REQUEST

    def _grow(self, size: int, small: bool) -> Block | None:
        if small:
            size = SMALL_SEGMENT
        elif size < MEDIUM_REQUEST:
            size = MEDIUM_SEGMENT
        else:
            size = round_up(size, LARGE_ROUNDING)
        if not self._has_room(size):
            return None
        self._lowest -= size
        return self.add_segment(
            self._lowest if self._addresses is None else next(self._addresses), size, small
        )

    def _has_room(self, size: int) -> bool:
        return self.cap_bytes is None or self.reserved_bytes + size <= self.cap_bytes

    def _merge(self, block: Block) -> Block:
        """Join a free block, which is in no pool, with its free neighbours."""
        for first, second in ((block, block.after), (block.before, block)):
            if (
                first is not None
                and second is not None
                and first.free
                and second.free
                and first.mapped == second.mapped
            ):
                self._take(second if first is block else first)
                first.size += second.size
                first.after = second.after
                if second.after is not None:
                    second.after.before = first
                block = first
        return block

    def _put(self, block: Block) -> None:
        if block.mapped:
            insort(self._pools[block.small], (block.size, block.address, block))

    def _take(self, block: Block) -> None:
        if block.mapped:
            pool = self._pools[block.small]
            del pool[bisect_left(pool, (block.size, block.address))]


class ExpandableAllocator(CachingAllocator):
    """With expandable_segments: one range of addresses per pool, mapped and unmapped by the page."""

    def __init__(self, cap_bytes: int | None = None) -> None:
        super().__init__(cap_bytes)
        self._heads = [Block(small * _EXPANSE, _EXPANSE, bool(small), mapped=False) for small in (0, 1)]

    def _should_split(self, block: Block, size: int) -> bool:
        return block.size - size >= ROUNDING

    def _best_fit(self, size: int, small: bool) -> Block | None:
        """A block that could grow counts at the size that it could reach, so it is taken last."""
        pool = self._pools[small]
        index = bisect_left(pool, (size,))
        while index + 1 < len(pool) and _reach(pool[index + 1][2]) < _reach(pool[index][2]):
            index += 1
        return pool[index][2] if index < len(pool) else None

    def _grow(self, size: int, small: bool) -> Block | None:
        """Map pages into the lowest run of free and unmapped addresses that is long enough."""
        start = block = self._heads[small]
        while not (block.free and block.address + block.size - start.address >= size):
            assert block.after is not None
            start, block = start if block.free else block.after, block.after
        page = SMALL_SEGMENT if small else MEDIUM_SEGMENT
        end = round_up(start.address % _EXPANSE + size, page) + small * _EXPANSE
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
        for small, pool in enumerate(self._pools):
            page = SMALL_SEGMENT if small else MEDIUM_SEGMENT
            for _, address, block in list(pool):
                lead = -(address % _EXPANSE) % page
                whole = (block.size - lead) // page * page
                if whole <= 0:
                    continue
                self._take(block)
                if lead:
                    head, block = block, block.split(lead)
                    self._put(head)
                if block.size > whole:
                    self._put(block.split(whole))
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
