"""The container's entry point. It serves the invoke API, or runs the `beam3r` command that its arguments name."""

import sys

from beam3r.challenge.driver import restart_if_too_old
from beam3r.cli import main

if __name__ == "__main__":
    restart_if_too_old()
    main(sys.argv[1:] or ["serve"])
