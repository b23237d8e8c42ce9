"""Checks that an example prints what its comment promises. Usage: PROGRAM SOURCE"""

import re
import subprocess
import sys
from pathlib import Path


def main(program: str, source_path: str) -> str | None:
    source = Path(source_path).read_text()
    promised = re.findall(r"std::cout .*// (.*)", source)[0].split()
    printed = subprocess.run([program], check=True, stdout=subprocess.PIPE, text=True).stdout
    if printed.split() != promised:
        return f"{program} printed {printed.split()}, not {promised}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
