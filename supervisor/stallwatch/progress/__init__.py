"""Text and files in, counters and phases out."""
