"""Runs the `nybble` command. `chat` and `serve` are Python, and the package carries the rest."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from nybble import _core


def main() -> NoReturn:
    if sys.argv[1:2] in (["chat"], ["serve"]):
        from nybble._commands.main import run

        sys.exit(run(sys.argv[1:]))
    command = Path(_core.__file__).parent / "_bundled" / "nybble"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execv(command, ["nybble", *sys.argv[1:]])


if __name__ == "__main__":
    main()
