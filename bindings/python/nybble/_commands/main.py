"""Parses the arguments, and turns a failure into one line and an exit status."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from nybble._commands import chat, serve
from nybble._commands.options import BadUsage, add_model_options
from nybble._commands.terminal import remark
from nybble._errors import Error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadUsage(f"{message} (see --help)")


def run(arguments: Sequence[str]) -> int:
    command = {"chat": chat, "serve": serve}[arguments[0]]
    parser = _Parser(f"nybble {arguments[0]}", description=command.__doc__, allow_abbrev=False)
    command.add_options(parser)
    add_model_options(parser)
    try:
        command.run(parser.parse_args(arguments[1:]))
    except BadUsage as error:
        remark(error)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return 141
    except ModuleNotFoundError as error:
        remark(f"{arguments[0]} needs {error.name}: install the extra nybble[serve]")
        return 1
    except (Error, OSError) as error:
        remark(error)
        return 1
    return 0
