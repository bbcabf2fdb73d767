"""The fork server's first import. It inherits pytest's -B flag, whatever its environment says."""

import sys

sys.dont_write_bytecode = False
