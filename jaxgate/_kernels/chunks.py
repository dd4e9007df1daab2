"""Cuts work into equal chunks, as a compiled loop needs."""


def largest_divisor(count: int, limit: int) -> int:
    """Finds the largest chunk size that leaves nothing over.

    Args:
      count: The number of items to cut into chunks.
      limit: The most items that a chunk should hold.

    Returns:
      The largest divisor of `count` that is at most `limit`, or 1 if there is none.
    """
    for size in range(min(count, limit), 1, -1):
        if count % size == 0:
            return size
    return 1
