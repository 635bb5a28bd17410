"""Splitting a sequence is right only if only weft's calls mix tokens and all positions are global.
This package refuses code inside `with cp:` for which that does not hold."""
