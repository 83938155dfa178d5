"""Operations for a CPU whose results do not depend on the order of their sums."""
