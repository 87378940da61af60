"""The keys of a name. All of them hash to the lock key's Cluster slot."""

import re
from functools import cache, lru_cache
from itertools import product

from redis.crc import key_slot

# The lock, its slot's last fence, the order of waiters, their claims, their processes' alarms.
Keys = tuple[bytes, bytes, bytes, bytes, bytes]


@cache
def _tags() -> dict[int, bytes]:
    """A hash tag for each slot. These 16,384 words hit every slot once."""
    letters = b"@ABCDEFGHIJKLMNO"
    words = map(bytes, product(letters[:4], letters, letters, letters))
    return {key_slot(word): word for word in words}


def check_prefix(prefix: str) -> bytes:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
    if "\0" in prefix:
        raise ValueError("prefix must not contain NUL")
    if "{" in prefix and not re.match(r"[^{]*\{[^}]+\}", prefix):
        raise ValueError(f"prefix {prefix!r} opens a hash tag with '{{' but does not complete it")
    return prefix.encode()


@lru_cache(1024)
def keys_of(prefix: bytes, text: str) -> Keys:
    name = text.encode(errors="surrogatepass")
    key = prefix + name
    stem = b"%b{%b}\0" % (prefix, _tags()[key_slot(key)])
    return key, stem + b"fence", stem + b"q:" + name, stem + b"w:" + name, stem + b"a:" + name


def channel_of(prefix: bytes, client: bytes) -> bytes:
    return prefix + b"wake:" + client


def scan_pattern(prefix: bytes, pattern: str) -> bytes:
    return re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + pattern.encode()
