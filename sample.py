"""The same as `vca-gen sample`."""

import sys

from vca_gen.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
