"""Splitting a sequence is right only if attention alone mixes tokens and all positions are global.
This package refuses code inside `with cp:` for which that does not hold."""
