"""Building blocks that every kernel uses: loops, pytrees, sort keys, exact sums, random numbers."""
