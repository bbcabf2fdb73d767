"""Mjolnir's files and names."""
