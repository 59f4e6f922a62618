"""Batch invariance: operations that give a token the same bits, whatever else is in its step.

Most Triton kernels already take one token in a program. The GEMMs do not: they choose split-K by
the step's size, and leave long steps to cuBLAS. Here a matrix's shape alone cuts its inputs into
*segments*. A tensor core walks each segment in order, which gives the same bits for any tile, and
the segments' sums are added in order and rounded once.
"""
