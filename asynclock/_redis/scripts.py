"""The Lua scripts, each joined to the shared files that it stands on."""

from hashlib import sha1
from importlib.resources import files


class Script:
    __slots__ = ("sha", "source")

    def __init__(self, *names: str) -> None:
        folder = files(__package__) / "lua"
        self.source = b"\n".join((folder / f"{name}.lua").read_bytes() for name in names)
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest().encode()


ACQUIRE = Script("acquire_free", "holders", "queue", "acquire")
EXTEND = Script("holders", "extend")
RELEASE = Script("release_free", "holders", "queue", "release")
REVOKE = Script("holders", "queue", "revoke")
INSPECT = Script("holders", "inspect")
FENCED = Script("fenced")

PRELOADED = (ACQUIRE, EXTEND, RELEASE, REVOKE, INSPECT)
