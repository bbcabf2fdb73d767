"""One folder for each tool. All work without the command line, and share only `common`."""
