"""The files that Thrud reads and writes, and the samples that calibrations are made from."""
