"""Proofs for single files, from their headers alone. One module a file format."""
