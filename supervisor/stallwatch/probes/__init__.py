"""Processes, stacks and GPUs in, a plain snapshot out."""
