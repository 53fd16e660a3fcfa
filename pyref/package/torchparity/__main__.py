"""The torchparity command, which is the binary that the wheel holds."""

import os
import subprocess
import sys

from torchparity._review import BINARY


def main() -> None:
    command = [str(BINARY), *sys.argv[1:]]
    if os.name == "nt":  # where exec returns at once, without the exit status
        sys.exit(subprocess.call(command))
    os.execv(BINARY, command)


if __name__ == "__main__":
    main()
