"""A cache of 4-bit or 8-bit codes, which attention reads as they are."""
