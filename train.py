"""The same as `vca-gen train`."""

import sys

from vca_gen.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
