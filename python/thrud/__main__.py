"""`python -m thrud` is the `thrud` command."""

from thrud.cli import main

main()
