"""Finds checkpoints, proves them whole, and moves torn ones aside."""
