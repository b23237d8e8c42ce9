"""Text from a model or a file must not steer the terminal."""

import re
import sys

# Control characters, and those that change the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def remark(message: object) -> None:
    print("nybble:", escaped(" ".join(str(message).split())), file=sys.stderr, flush=True)
