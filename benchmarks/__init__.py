"""Measurements of exserve, alone and beside its peers. Run them from the root of a checkout."""
