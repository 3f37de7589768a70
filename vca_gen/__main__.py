import os
import sys

# python -m searches the working folder first, so a random.py there would run in place of the library's. Where that
# folder is our own checkout, it has to stay.
if not sys.flags.safe_path and sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from vca_gen.commands.main import main

raise SystemExit(main())
