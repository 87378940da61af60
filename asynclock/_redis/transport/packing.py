"""Packs the requests of the hot path."""

from hiredis import pack_command

from ..protocol import Command

_MOST_TEMPLATES = 4096
_BLANK = b"\xff"

_templates: dict[tuple[int, ...], bytes] = {}


def pack_request(request: Command) -> bytes:
    """As `pack_command`, for a request that `protocol` has made, in a third of its time.

    Requests whose arguments have the same lengths differ only in those arguments. So hiredis packs
    one with blanks, and the others fill them in.
    """
    # Of all seven keys, the lengths of the lock key and the fence key give those of the rest.
    if len(request) == 12:
        shape: tuple[int, ...] = (
            len(request[3]),
            len(request[5]),
            len(request[10]),
            len(request[11]),
        )
    elif len(request) == 13:
        shape = (
            len(request[3]), len(request[5]), len(request[10]), len(request[11]), len(request[12]),
        )  # fmt: skip
    else:
        shape = (0, *map(len, request))
    template = _templates.get(shape)
    if template is None:
        if not all(request) or len(_templates) >= _MOST_TEMPLATES:
            packed: bytes = pack_command(request)
            return packed
        blanks: Command = tuple(_BLANK * len(argument) for argument in request)
        template = _templates[shape] = b"%b".join(filter(None, pack_command(blanks).split(_BLANK)))
    return template % request
