"""Runs the `tenure` command that a wheel carries."""

import os
import sys
from pathlib import Path


def main() -> None:
    command = Path(__file__).with_name("bin") / "tenure"
    if not command.is_file():
        sys.exit("tenure: this package is not from a wheel, so it does not carry the command")
    # The command looks for NVIDIA's wheels where this interpreter would.
    os.environ["PYTHONPATH"] = os.pathsep.join(folder or os.curdir for folder in sys.path)
    os.execv(command, ["tenure", *sys.argv[1:]])


if __name__ == "__main__":
    main()
