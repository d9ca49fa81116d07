"""`python -m tests.simulated_gpu ARGUMENTS` runs `python ARGUMENTS` with two simulated GPUs."""

import os
import sys

from tests.simulated_gpu import environment

if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
