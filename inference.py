"""The container's entry point. It serves the invoke API, or runs the `beam3r` command that its arguments name."""

import sys

from beam3r.cli import main

if __name__ == "__main__":
    main(sys.argv[1:] or ["serve"])
