"""The limits on one matrix. They are checked on its sizes, before any memory is taken."""

from compressproj.core.values import within_limit

MAX_STORED = 2**33  # numbers, in the variables of one matrix
MAX_BLOCKS = 2**31 - 1  # Blocks are counted in 32 bits.


def check_stored(count: int, shape: object) -> None:
    within_limit(f"The numbers in a {shape} matrix", count, MAX_STORED, "give smaller sizes")


def check_blocks(which: str, count: int) -> None:
    within_limit(f"The blocks {which}", count, MAX_BLOCKS, "use larger blocks")
