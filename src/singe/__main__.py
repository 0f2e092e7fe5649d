"""`python -m singe`."""

import sys

from singe.cli import main

if __name__ == "__main__":
    sys.exit(main())
