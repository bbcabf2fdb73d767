"""The public import paths of benchmarks, whose code is in `thrud.tools.bench`."""
