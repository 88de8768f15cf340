"""Ties the stages together: watch, judge, capture, stop, clean, pick a checkpoint, start."""
