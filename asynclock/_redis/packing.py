"""Packs the requests of the hot path in a fifth of the time that hiredis takes for them.

hiredis still does the packing, but only once for a name's keys, and once for all the calls of a
script whose arguments have the same lengths.
"""

from collections.abc import Callable
from typing import Any

import hiredis

Command = tuple[Any, ...]
pack_command: Callable[[Command], bytes] = hiredis.pack_command  # its stub allows one argument

_MOST_TEMPLATES = 4096
_BLANK = b"\xff"


def pack_keys(keys: tuple[bytes, ...]) -> bytes:
    """As they stand inside a packed command."""
    return pack_command(keys).partition(b"\n")[2]


class Templates(dict[tuple[int, ...], bytes]):
    """Of one script, by the lengths of its arguments, none of which may be empty.

    `template % (pack_keys(keys), *arguments)` is the packed EVALSHA.
    """

    def __init__(self, sha: bytes, key_count: int) -> None:
        self._sha = sha
        self._blank_keys = (b"",) * key_count

    def __missing__(self, lengths: tuple[int, ...]) -> bytes:
        keys, blanks = self._blank_keys, (_BLANK * length for length in lengths)
        packed = pack_command((b"EVALSHA", self._sha, len(keys), *keys, *blanks))
        around_blanks = filter(None, packed.replace(pack_keys(keys), b"%b").split(_BLANK))
        if len(self) >= _MOST_TEMPLATES:
            self.clear()
        template = self[lengths] = b"%b".join(around_blanks)
        return template
