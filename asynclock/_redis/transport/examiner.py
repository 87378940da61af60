"""Looks at the server behind one connection: when it opens, and again while it is in use."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from ..._core import clock, timing
from ..packing import Command
from ..protocol import new_id
from ..scripts import MARK, PRELOADED, Script
from .facts import MOST_REPLICAS, Facts, numbered
from .failures import Broken, Deposed, Refused, describe, has_code, is_migrating, is_withheld
from .mark import Mark, Sighting, next_mark
from .primaries import CheckServer
from .server import Gate, Server
from .stream import ReplyError
from .wire import Wire, checked

_FIRST_ROLL_CALL, _LATER_ROLL_CALL = 50, 10  # milliseconds, for which each holds up the connection
_ROLL_CALL_EVERY = 3.0
_WAS_A_REPLICA = "Redis has been a replica since this connection was opened"
_LOCAL_START_MATTERS_FOR = 60.0
_WITNESS_STEPS = 8


class Findings(NamedTuple):
    asked_at: float
    mark: Mark
    gate: Gate
    replicas: tuple[str, ...]  # that are connected
    prompt_replicas: int
    lists_replicas: bool  # if not, they were counted with a WAIT, which misses the slow ones
    may_evict: bool


class Examiner:
    """A look takes one round trip, and a second if the mark changes or scripts are missing.

    A server that gives no run id is known by a canary: a script of our own with a random name.
    No restart keeps it, and from Redis 7 no replica gets it.
    """

    def __init__(
        self,
        wire: Wire,
        server: Server,
        mark_key: bytes | None,
        confirm: Callable[[CheckServer], Awaitable[object]],
    ) -> None:
        self._wire = wire
        self._confirm = confirm
        self._server = server
        self._key = mark_key  # None where this node has no slot to keep one in
        self._canary: str | None = None
        self._run_id: str | None = None
        self._forked_from: str | None = None
        self._role: str | None = None  # when the connection opened, for where INFO gives none
        self._is_local = wire.stream.in_process
        self._own_ip: str | None = None
        self._syncs_always = False
        self._roll: tuple[str, ...] = ()
        self._roll_called_at = -inf
        self._wait_refusal: Refused | None = None
        self.unloaded: set[Script] = set()  # to be sent in full

    async def greet(self) -> Findings:
        asked_at = clock.now()
        hello, client, exist, fsync, on_rewrite, *replies = await self._wire.ask(
            (b"HELLO", 2),
            (b"CLIENT", b"INFO"),
            (b"SCRIPT", b"EXISTS", *(script.sha for script in PRELOADED)),
            (b"CONFIG", b"GET", b"appendfsync"),
            (b"CONFIG", b"GET", b"no-appendfsync-on-rewrite"),
            *self._questions(),
        )
        if isinstance(hello, list) and b"role" in hello[:-1]:
            self._role = hello[hello.index(b"role") + 1].decode(errors="replace")
        if isinstance(client, bytes):
            fields = dict(re.findall(r"(\w+)=(\S*)", client.decode(errors="replace")))
            own_address = self._wire.stream.own_address
            self._is_local |= own_address is not None and fields.get("addr") == own_address
            self._own_ip = fields.get("laddr", "").rpartition(":")[0].strip("[]")
        self._syncs_always = all(
            isinstance(reply, list) and reply[1:] == [value]
            for reply, value in ((fsync, b"always"), (on_rewrite, b"no"))
        )
        exist = exist if isinstance(exist, list) else [0] * len(PRELOADED)
        missing = [script for script, found in zip(PRELOADED, exist, strict=True) if not found]
        findings, met_ago = await self._conclude(asked_at, replies, missing, inf, is_first=True)
        if met_ago < timing.LOCAL_RESTART_WAIT and self._must_await_witnesses(findings.mark):
            # In steps, so that a pause of the whole machine is not taken for the holders' silence.
            for _ in range(_WITNESS_STEPS):
                await asyncio.sleep((timing.LOCAL_RESTART_WAIT - met_ago) / _WITNESS_STEPS)
            return await self.look(inf)
        return findings

    async def look(self, patience: float) -> Findings:
        asked_at = clock.now()
        replies = await self._wire.ask(*self._questions(), patience=patience)
        return (await self._conclude(asked_at, replies, [], patience, is_first=False))[0]

    async def check_same_server(self, fresh: Wire) -> None:
        """Raise Deposed unless a fresh connection has led to the same run of the same primary."""
        if self._canary is None:
            facts = Facts.of(checked((await fresh.ask((b"INFO",)))[0]))
            is_same = facts.run_id == self._run_id and facts.role != "slave"
            is_same &= not facts.forked_from or facts.forked_from == self._forked_from
        else:
            is_same = await _has_canary(fresh, self._canary)
        if not is_same:
            raise Deposed("its address now leads to another server")

    def _must_await_witnesses(self, mark: Mark) -> bool:
        """Holders of the server's last run may be about to say so. A witness need not wait."""
        return (
            self._is_local
            and not self._wire.stream.in_process
            and self._server.settings.restart_grace != 0
            and not (mark.witnessed or mark.whole or mark.promoted == mark.met)
            and mark.met - mark.started < _LOCAL_START_MATTERS_FOR
        )

    def _questions(self) -> list[Command]:
        # INFO comes after the marks, so whoever replaces a mark has newer facts than it.
        keys = () if self._key is None else (self._key, self._key + b":canary")
        return [*((b"GET", key) for key in keys), (b"TIME",), (b"INFO",)]

    async def _conclude(
        self,
        asked_at: float,
        replies: list[Any],
        missing: list[Script],
        patience: float,
        is_first: bool,
    ) -> tuple[Findings, float]:
        """Also returns how long ago the first store met this run of the server."""
        now = clock.now()
        *marks, time, info = replies
        facts = self._read_facts(info)
        if is_withheld(time):
            raise Refused(f"locks need the TIME command: {describe(time)}")
        server_now = int(checked(time)[0]) + int(time[1]) / 1e6

        # Stores that see a run id and stores that do not would overwrite each other's marks.
        key, stored = self._key, marks[facts.run_id is None] if marks else None
        if key is not None and facts.run_id is None:
            key += b":canary"
        if isinstance(stored, ReplyError):
            if not (is_withheld(stored) or is_migrating(stored) or has_code(stored, "ASK")):
                raise stored
            key = stored = None
        if facts.replicas is None and self._server.settings.replicas is None:
            await self._call_roll(key, stored, now, patience, is_first)

        is_confirmed = False
        while True:
            old = Mark.decode(stored)
            run_id = facts.run_id or await self._identify(old)
            if self._run_id not in (None, facts.run_id):
                raise Broken("the connection now leads to another server")
            if not is_first and facts.forked_from and facts.forked_from != self._forked_from:
                raise Broken(_WAS_A_REPLICA)
            durable = self._syncs_always and facts.logs_writes
            replicas = self._roll if facts.replicas is None else facts.replicas
            seen = Sighting(server_now, run_id, facts, replicas, durable, self._own_ip)
            known = self._server.mark
            mark = next_mark(old, known, seen)
            if mark == old and not missing:
                break
            # Inequality 3 of `timing` counts from when a store was led here by a dial that began
            # after the promotion. An old connection shows no such thing, and nor does a slow dial.
            is_new = not any(each and each.met == mark.met for each in (old, known))
            if is_new and not is_first:
                raise Broken(_WAS_A_REPLICA)
            if is_new and mark.promoted == mark.met and not is_confirmed:
                self._run_id, self._forked_from = facts.run_id, facts.forked_from
                await self._confirm(self.check_same_server)
                facts, server_now, now = await self._facts_again(facts, patience)
                is_confirmed = facts.forked_from == self._forked_from
                continue
            winner = await self._replace(key, stored, mark.encode(), missing, patience)
            if winner is None or (mark == old and Mark.decode(winner) == mark):
                break
            stored, missing = winner, []
            facts, server_now, now = await self._facts_again(facts, patience)

        self._run_id, self._forked_from, self._server.mark = facts.run_id, facts.forked_from, mark
        gate = self._server.gate(mark, facts, self._is_local, server_now, now)
        if gate.refusal is None and self._wait_refusal is not None:
            gate = replace(gate, refusal=self._wait_refusal)
        prompt = len(replicas) if facts.replicas is None else facts.prompt_replicas
        may_evict = facts.eviction != "noeviction" and not self._wire.stream.in_process
        findings = Findings(
            asked_at, mark, gate, replicas, prompt, facts.replicas is not None, may_evict
        )
        return findings, max(server_now - mark.met, 0)  # the server's clock may have stepped back

    async def _facts_again(self, facts: Facts, patience: float) -> tuple[Facts, float, float]:
        """Time has passed, or another store's mark has won and may stand on newer facts."""
        time, info = await self._wire.ask((b"TIME",), (b"INFO",), patience=patience)
        server_now = int(checked(time)[0]) + int(time[1]) / 1e6
        return self._read_facts(info), server_now, clock.now()

    def _read_facts(self, info: Any) -> Facts:
        facts = Facts() if is_withheld(info) else Facts.of(checked(info))
        role = facts.role or self._role
        if role in ("slave", "replica"):
            raise Deposed("this Redis is a replica, and locks need the primary")
        if role not in (None, "master"):
            raise Refused(
                f"this server has role {role!r}, so there may be several primaries, and each"
                " would grant the same lock"
            )
        return facts

    async def _identify(self, stored: Mark | None) -> str:
        """The stored mark's canary if this run of the server has it, and otherwise one of ours."""
        known = self._server.mark
        names = [mark.run_id for mark in (stored, known) if mark is not None]
        alive = [
            name
            for name in dict.fromkeys(names)
            if name == self._canary or await _has_canary(self._wire, name)
        ]
        if alive:
            self._canary = alive[0]
        elif self._canary is None:
            self._canary = new_id().decode()
            _require_lua((await self._wire.ask((b"EVAL", _canary(self._canary).source, 0)))[0])
        if known is not None and known.run_id in alive[1:]:  # two stores named this run at once
            self._server.mark = replace(known, run_id=self._canary)
        return self._canary

    async def _replace(
        self,
        key: bytes | None,
        old: bytes | None,
        new: bytes,
        missing: list[Script],
        patience: float,
    ) -> bytes | None:
        """Returns the mark of another store that was quicker. Loads scripts on the way."""
        commands: list[Command] = [(b"SCRIPT", b"LOAD", script.source) for script in missing]
        arguments = (1, key, old or b"", new)
        if key is not None:
            commands.append((b"EVALSHA", MARK.sha, *arguments))
        replies = await self._wire.ask(*commands, patience=patience) if commands else []
        self.unloaded |= {
            script
            for script, reply in zip(missing, replies, strict=False)
            if isinstance(reply, ReplyError)
        }
        if key is None:
            return None
        reply = replies[-1]
        if has_code(reply, "NOSCRIPT"):
            (reply,) = await self._wire.ask((b"EVAL", MARK.source, *arguments), patience=patience)
        if isinstance(reply, ReplyError) and (is_migrating(reply) or has_code(reply, "ASK|OOM")):
            return None
        stored: bytes = _require_lua(reply)
        return None if stored in (new, b"unwritable") else stored

    async def _call_roll(
        self, key: bytes | None, stored: bytes | None, now: float, patience: float, is_first: bool
    ) -> None:
        """Count replicas with no INFO. A WAIT asks them only after a write on this connection."""
        if key is None or now < self._roll_called_at + _ROLL_CALL_EVERY:
            return
        self._roll_called_at = now
        known = Mark.decode(stored)
        more = MOST_REPLICAS if is_first or known is None else len(known.replicas) + 1
        timeout = _FIRST_ROLL_CALL if is_first else _LATER_ROLL_CALL
        *_, count = await self._wire.ask(
            (b"SET", key + b":roll", b"", b"PX", 1000),
            (b"DEL", key + b":roll"),
            (b"WAIT", more, timeout),
            patience=patience + timeout / 1000,
        )
        if is_withheld(count):
            self._wait_refusal = Refused(
                "this Redis shows its replicas neither in INFO nor through WAIT, so a failover"
                " could make two holders. Allow one of them, or accept the risk with"
                " Store(redis, replicas=0)"
            )
        else:
            self._roll = numbered(checked(count))


def _canary(name: str) -> Script:
    return Script(b"return 1 -- " + name.encode())


async def _has_canary(wire: Wire, name: str) -> bool:
    (reply,) = await wire.ask((b"EVALSHA", _canary(name).sha, 0))
    return not has_code(reply, "NOSCRIPT") and bool(_require_lua(reply))


def _require_lua(reply: Any) -> Any:
    if is_withheld(reply):
        missing = re.search(r"MISSING (.*)", str(reply))
        what = missing[1] if missing else f"Lua scripts ({describe(reply)})"
        raise Refused(f"this server does not give us {what}, which locks need")
    return checked(reply)
