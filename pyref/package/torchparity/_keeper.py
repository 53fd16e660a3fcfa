"""Ends a review and removes its folder if the caller is killed, when none of the caller's own code runs.

Run as a program, it reads the ids of the review's processes until the caller's end of the pipe closes.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def folder() -> Iterator[tuple[Path, Callable[[int], None]]]:
    """A temporary folder, and a function that is given the id of the process that uses it, or else 0."""
    with tempfile.TemporaryDirectory(prefix="torchparity-") as path:
        command = [sys.executable, "-I", "-S", __file__, path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as keeper:
            try:
                yield Path(path), lambda process: print(process, file=keeper.stdin, flush=True)
            finally:
                keeper.kill()


if __name__ == "__main__":
    running = int(["0", *sys.stdin][-1])
    with contextlib.suppress(OSError):  # it has ended
        for _ in range(20 if running else 0):
            os.kill(running, signal.SIGTERM)
            time.sleep(0.1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
