"""Packs the requests of the hot path."""

from hiredis import pack_command

from ..protocol import Command

_MOST_TEMPLATES = 4096
_BLANK = b"\xff"

_templates: dict[tuple[int, ...], bytes] = {}


def pack_request(request: Command) -> bytes:
    """As `pack_command`, for a request of bytes alone, in half its time.

    Requests whose arguments have the same lengths differ only in those arguments. So hiredis packs
    one with blanks, and the others fill them in.
    """
    shape = tuple(map(len, request))
    template = _templates.get(shape)
    if template is None:
        if not all(shape) or len(_templates) >= _MOST_TEMPLATES:
            packed: bytes = pack_command(request)
            return packed
        blanks: Command = tuple(_BLANK * length for length in shape)
        packed = pack_command(blanks)
        template = _templates[shape] = b"%b".join(filter(None, packed.split(_BLANK)))
    return template % request
