"""A package, because tests/gpu has files of the same names."""
