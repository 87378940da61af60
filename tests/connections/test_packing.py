"""Requests that are packed from a template are byte for byte what hiredis makes of them."""

import random

from hiredis import pack_command

from asynclock._core.terms import EXCLUSIVE, terms_of
from asynclock._redis import protocol
from asynclock._redis.transport.packing import pack_request


def test_every_kind_of_request_is_packed_as_hiredis_packs_it():
    choices = random.Random(1)

    def text(most):
        return "".join(choices.choices("%b\r\n$é\udcff ", k=choices.randrange(1, most)))

    for _ in range(3000):
        keys = protocol.keys_of(b"%" * choices.randrange(3), text(4))
        terms = terms_of(EXCLUSIVE, 0, 1, "", choices.choice([None, "%s"]), 10, None, None, 0, 0)
        parts = protocol.record_parts(terms, b"n", b"host 1 ", choices.random() < 0.2)
        token, fence = b"n." + b"0" * choices.randrange(2), 10 ** choices.randrange(3)
        how, flag = choices.choice([protocol.TRY, protocol.QUEUE]), choices.random() < 0.5
        for request in (
            protocol.acquire_request(keys, token, parts, text(3), how, 1 + flag, 0, 0, b""),
            protocol.release_request(keys, token, fence, flag, b""),
            protocol.extend_request(keys, token, fence, flag, fence * flag, True),
            protocol.detach_request(keys, token, fence, b"ticket", fence),
            protocol.sweep_request(keys),
            protocol.Inspection(keys, with_waiters=flag).request(),
            protocol.Revocation(keys, fence if flag else None).request(),
        ):
            assert pack_request(request) == pack_command(request)
