"""Removes leftovers that are provably dead."""
