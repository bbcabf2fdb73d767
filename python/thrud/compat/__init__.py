"""Readers for the files and names of other projects."""
