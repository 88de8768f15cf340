"""The job that `stallwatch demo` rescues."""
