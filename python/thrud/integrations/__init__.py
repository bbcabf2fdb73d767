"""Thrud inside inference engines. Each integration imports its engine only when it is used."""
