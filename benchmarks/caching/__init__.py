"""The parts of the benchmark of quantized caches."""
