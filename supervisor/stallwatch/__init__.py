"""A supervisor for unattended training jobs."""
