"""Keeps what messages hold from becoming special tokens, whatever a template does with it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from nybble._errors import ParameterError

# Nearly every special token starts with a bracket. With a bar, a name that a template puts between
# brackets would be one.
_MARKS = "<[|｜"
# Rare ideographs. They have no case and are printable, so filters such as `upper` leave them alone.
_STAND_INS = range(0x20000, 0x2A6D7)


class Specials:
    """Where in a text a special token could start."""

    def __init__(self, spellings: Iterable[str]) -> None:
        others = [spelling for spelling in spellings if spelling[0] not in _MARKS]
        self.starts = "".join(sorted({*_MARKS, *(spelling[0] for spelling in others)}))
        self.others = re.compile(f"(?s)(?={'|'.join(map(re.escape, others))}).") if others else None


class Disguise:
    """Swaps those characters for ones that `used` lacks, and back once the template has run."""

    def __init__(self, specials: Specials, used: str) -> None:
        taken = set(used)
        free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
        self._specials = specials
        self._stand_ins = dict(zip(specials.starts, free, strict=False))
        if len(self._stand_ins) != len(specials.starts):
            raise ParameterError("messages", "they hold every character of CJK Extension B")

    def hide(self, value: Any) -> Any:
        """`value` is made of JSON's types."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        if isinstance(value, str):
            if others := self._specials.others:
                value = others.sub(lambda match: self._stand_ins[match[0]], value)
            for mark in _MARKS:
                value = value.replace(mark, self._stand_ins[mark])
        return value

    def reveal(self, text: str) -> list[tuple[str, bool]]:
        """The true text in pieces, each with whether it may spell special tokens."""
        for stand_in in self._stand_ins.values():  # For `tojson(ensure_ascii=true)`.
            text = text.replace(json.dumps(stand_in)[1:-1], stand_in)
        hidden = f"[{''.join(self._stand_ins.values())}]"
        # One plain piece runs on until the template could start a token, which keeps them few.
        parts = re.split(f"({hidden}(?:[^{re.escape(self._specials.starts)}]*{hidden})?)", text)
        for mark, stand_in in self._stand_ins.items():
            parts[1::2] = [part.replace(stand_in, mark) for part in parts[1::2]]
        return [(part, index % 2 == 0) for index, part in enumerate(parts)]
