"""The same as `vca-gen evaluate`."""

import sys

from vca_gen.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
