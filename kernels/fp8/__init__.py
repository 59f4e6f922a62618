"""8-bit activations: GEMMs whose two operands are both FP8 (E4M3)."""
