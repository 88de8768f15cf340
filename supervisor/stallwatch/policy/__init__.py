"""Settings: their types, sources and validation."""
