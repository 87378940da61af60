"""How to find one primary, and how to ask whether it still is one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from math import inf
from typing import Any, NamedTuple, TypeVar

from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection
from redis.asyncio.sentinel import SentinelConnectionPool

from .connections import Dialed, Dialer, ask, dialer
from .failures import Refused, Unreachable, connect_failure
from .server import Server

T = TypeVar("T")
Address = tuple[str, int]

_STRAGGLERS = 0.1


class Location(NamedTuple):
    dial: Dialer
    address: Address | None = None
    replicas: int = 0  # how many it should have


class Primary:
    """A server at a fixed address. A fresh connection is all the confirmation there can be."""

    # How often to confirm it again while some of its replicas do not count.
    confirm_every = inf

    def __init__(self, server: Server, dial: Dialer) -> None:
        self.server = server
        self._dial = dial

    async def locate(self, timeout: float) -> Location:
        return Location(self._dial)

    async def confirm(self, location: Location, timeout: float) -> None:
        """Raise unless `location` is still the primary."""

    def suspect(self) -> None:
        """Note that its connection failed."""

    def moved(self, error: exceptions.MovedError) -> Exception:
        return Refused("this Redis is a Cluster node: pass a RedisCluster client")


async def survey(
    dials: Iterable[Dialer],
    question: Callable[[AbstractConnection], Awaitable[T]],
    enough: int,
    timeout: float,
    linger: float = _STRAGGLERS,
) -> dict[int, T]:
    """Ask several servers at once. Returns at least `enough` answers, by position, or raises."""
    answers: dict[int, T] = {}
    failure: Exception = TimeoutError()

    async def ask_one(position: int, dial: Dialer) -> None:
        nonlocal failure
        try:
            async with Dialed(dial) as connection:
                answers[position] = await question(connection)
        except (exceptions.RedisError, OSError, Refused) as error:
            failure = error
            return
        if len(answers) == enough and not limit.expired():
            limit.reschedule(asyncio.get_running_loop().time() + linger)

    try:
        async with asyncio.timeout(timeout) as limit:
            asks = [ask_one(position, dial) for position, dial in enumerate(dials)]
            await asyncio.gather(*asks, return_exceptions=True)
    except TimeoutError:
        pass
    if len(answers) >= enough:
        return answers
    raise failure if isinstance(failure, TimeoutError) else connect_failure(failure)


class _Vote(NamedTuple):
    epoch: int
    address: Address
    replicas: int
    undecided: bool
    sees_it: bool


class SentinelPrimary(Primary):
    """Whichever server a majority of Sentinels names while no failover is under way."""

    confirm_every = 1.0  # unlike a Cluster node, one that is cut off goes on taking writes

    def __init__(self, server: Server, pool: SentinelConnectionPool) -> None:
        self.server = server
        self._pool = pool

    async def _elect(self, timeout: float) -> tuple[_Vote, bool]:
        """The winning vote, and whether a majority of Sentinels can reach that server."""
        pools = [sentinel.connection_pool for sentinel in self._pool.sentinel_manager.sentinels]
        dials = [dialer(pool.connection_class, pool.connection_kwargs) for pool in pools]
        majority = len(dials) // 2 + 1
        try:
            votes = list((await survey(dials, self._vote, majority, timeout)).values())
        except Unreachable as error:
            raise Unreachable(f"no majority of Sentinels answers: {error}") from None
        newest = max(votes)
        # One Sentinel alone knows of a manual failover, so any one may object.
        if any(vote.undecided for vote in votes) or (
            sum(vote.address == newest.address for vote in votes) < majority
        ):
            raise Unreachable("a Sentinel failover is under way")
        return newest, sum(v.address == newest.address and v.sees_it for v in votes) >= majority

    async def locate(self, timeout: float) -> Location:
        newest, _ = await self._elect(timeout)
        host, port = newest.address
        secure = issubclass(self._pool.connection_class, SSLConnection)
        dial = dialer(
            SSLConnection if secure else Connection,
            self._pool.connection_kwargs,
            host=self._pool.sentinel_manager._force_master_ip or host,
            port=port,
        )
        return Location(dial, newest.address, newest.replicas)

    async def confirm(self, location: Location, timeout: float) -> None:
        newest, in_sight = await self._elect(timeout)
        if newest.address != location.address:
            raise Unreachable("a Sentinel failover is under way")
        if not in_sight:
            raise Unreachable("the primary is cut off from its replicas and from the Sentinels")

    async def _vote(self, connection: AbstractConnection) -> _Vote:
        service = self._pool.service_name
        reply: list[Any] = await ask(connection, "SENTINEL", "MASTER", service)
        state = dict(zip(reply[::2], reply[1::2], strict=True))
        host, port = await ask(connection, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        # The two addresses differ once a replica is promoted and the rest are being repointed.
        promoted = (host, port) != (state[b"ip"], state[b"port"])
        return _Vote(
            epoch=int(state[b"config-epoch"]),
            address=(host.decode(), int(port)),
            replicas=int(state[b"num-slaves"]),
            undecided=b"failover_in_progress" in state[b"flags"] and not promoted,
            sees_it=promoted
            or (
                not {b"s_down", b"o_down", b"disconnected"} & set(state[b"flags"].split(b","))
                and int(state[b"last-ping-sent"]) < 1000
            ),
        )
