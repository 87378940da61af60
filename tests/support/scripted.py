"""The library's Lua scripts on a real server, under a clock that the test sets."""

from math import inf

import redis

from asynclock._core.terms import EXCLUSIVE, PERMIT, terms_of
from asynclock._redis import protocol

PREFIX, NAME = b"asynclock:", "name"
KEYS = protocol.keys_of(PREFIX, NAME)
LOCK, BACKUP, FENCE, QUEUE, WAITERS, ALARMS, RENEWALS = KEYS.all
START = 4_000_000_000_000  # so far ahead that the server expires nothing by its own clock

_EXPIRY = b"""
local real = redis
local function real_time()
  local time = real.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
local function expires_at(key)
  while true do
    local now, life = real_time(), real.call('PTTL', key)
    if now == real_time() then return life < 0 and life or now + life end
  end
end
"""
# Goes around an unchanged script. It answers the three commands that depend on the time, and
# counts each command and each item of a reply as one piece of work.
_AROUND = b"""
local time, work = tonumber(real.call('GET', 'clock')), 0
local function size(reply)
  local items = 1
  if type(reply) == 'table' then
    for _, item in ipairs(reply) do items = items + size(item) end
  end
  return items
end
local function counted(reply)
  work = work + size(reply)
  return reply
end
local redis = setmetatable({}, {__index = real})
function redis.pcall(...) return counted(real.pcall(...)) end
function redis.call(command, ...)
  local key, life = ...
  if command == 'TIME' then return counted({math.floor(time / 1000), time %% 1000 * 1000}) end
  if command == 'PEXPIRE' then return counted(real.call('PEXPIREAT', key, time + life)) end
  if command ~= 'PTTL' then return counted(real.call(command, ...)) end
  local ends = expires_at(key)
  return counted(ends < 0 and ends or ends - time)
end
local reply = (function()
%b
end)()
return {work, reply}
"""
_SET_CLOCK = b"""
redis.call('SET', 'clock', ARGV[1])
for _, key in ipairs(KEYS) do
  local ends = expires_at(key)
  if ends >= 0 and ends < tonumber(ARGV[1]) then redis.call('DEL', key) end
end
"""
_EXPIRIES = b"""
local ends = {}
for index, key in ipairs(KEYS) do ends[index] = expires_at(key) end
return ends
"""


def acquire_request(
    token,
    mode=EXCLUSIVE,
    *,
    how=protocol.QUEUE,
    serial=1,
    place=0,
    line_ttl=0,
    ticket="",
    client=None,
    backed=False,
    permits=1,
    label=None,
    candidate="",
    task="task",
    ttl=10_000,
    grace=0,
    min_hold=0,
    max_hold=0,
):
    """Times are milliseconds, and a `mode` that is a number is a semaphore's limit.

    A token is `PROCESS.NUMBER`, and the process is also the client unless one is given.
    """
    kind, limit = (PERMIT, int(mode)) if str(mode).isdigit() else (mode, 0)
    times = ttl / 1000, inf, max_hold / 1000 or None, min_hold / 1000, grace / 1000
    terms = terms_of(kind, limit, permits, candidate, label, *times)
    client = client or token.partition(".")[0]
    parts = protocol.record_parts(terms, client.encode(), protocol.origin_of("host", 1), backed)
    return protocol.acquire_request(
        KEYS, token.encode(), parts, task, how, serial, place, line_ttl / 1000, ticket.encode()
    )


def release_request(token, fence=0, is_alone=False, ticket="", client=None):
    client = (client or token.partition(".")[0]).encode()
    return protocol.release_request(KEYS, token.encode(), fence, is_alone, ticket.encode(), client)


def extend_request(token, fence, backed=False, adopt=0, restart_holds=False, held_for=None):
    keys = protocol.extend_keys(PREFIX, NAME, backed, bool(adopt))
    held_for = 0 if restart_holds or adopt else held_for
    return protocol.extend_request(keys, token.encode(), fence, b"", adopt, held_for)


class Scripted:
    """Runs the requests of `protocol` on one name, and listens on clients' channels."""

    def __init__(self, server):
        self.admin = redis.Redis(unix_socket_path=server.socket_path, protocol=2)
        self._listener = redis.UnixDomainSocketConnection(server.socket_path, protocol=2)
        self._runner = redis.UnixDomainSocketConnection(server.socket_path, protocol=2)
        self._hashes = {}
        self.reset()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._listener.disconnect()
        self._runner.disconnect()
        self.admin.close()

    def reset(self):
        self.admin.flushall()
        self._tell_listener("UNSUBSCRIBE")
        self.work = []  # of each script so far
        self.set_clock(START)

    def set_clock(self, now):
        self.now = now
        self._run([(self._load(_SET_CLOCK), len(KEYS.all), *KEYS.all, now)])

    def expiries(self):
        """When each key that exists expires, or -1 if it has no TTL."""
        (ends,) = self._run([(self._load(_EXPIRIES), len(KEYS.all), *KEYS.all)])
        return {key: end for key, end in zip(KEYS.all, ends, strict=True) if end != -2}

    def evict(self):
        """Do the worst that a `volatile-*` policy may. Returns the keys that went."""
        keys = [key for key, end in self.expiries().items() if end >= 0]
        if keys:
            self.admin.delete(*keys)
        return keys

    def contents(self):
        """All that is stored for the name."""
        admin = self.admin
        read = {
            b"string": admin.get,
            b"hash": admin.hgetall,
            b"zset": lambda key: admin.zrange(key, 0, -1, withscores=True),
        }
        return {key: (read[admin.type(key)](key), end) for key, end in self.expiries().items()}

    def send(self, request, source=None):
        """Its reply. With a `source`, that runs in place of the request's own script."""
        return self.send_all([request], source)[0]

    def send_all(self, requests, source=None):
        calls = [
            (self._load(source or request[0].source, _AROUND), *protocol.arguments_of(request))
            for request in requests
        ]
        replies = []
        for work, reply in self._run(calls):
            if isinstance(reply, Exception):
                raise reply
            self.work.append(work)
            replies.append(reply)
        return replies

    def snapshot(self):
        inspection = protocol.Inspection(KEYS, with_waiters=True)
        while not inspection.is_complete:
            inspection.read_page(self.send(inspection.request()))
        return inspection.snapshot(NAME)

    def revoke(self, fence=None):
        revocation = protocol.Revocation(KEYS, fence)
        while not revocation.is_complete:
            revocation.read_page(self.send(revocation.request()))
        return revocation.count

    def set_connected(self, client, connected=True):
        channel = protocol.channel_of(PREFIX, client.encode())
        self._tell_listener("SUBSCRIBE" if connected else "UNSUBSCRIBE", channel)

    def pushes(self):
        """The (client, message) pairs that have been published since the last call."""
        return self._tell_listener("PING")

    def _load(self, source, around=b"%b"):
        if source not in self._hashes:
            self._hashes[source] = self.admin.script_load(_EXPIRY + around % source)
        return self._hashes[source]

    def _run(self, calls):
        """A bare connection, because a client and its pool cost more than the scripts do."""
        runner, replies, errors = self._runner, [], []
        runner.send_packed_command(runner.pack_commands((b"EVALSHA", *call) for call in calls))
        for _ in calls:
            try:
                replies.append(runner.read_response())
            except redis.ResponseError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return replies

    def _tell_listener(self, *command):
        self._listener.send_command(*command)
        if command != ("PING",):
            self._listener.send_command("PING")
        pushes = []
        while (reply := self._listener.read_response()) not in (b"PONG", [b"pong", b""]):
            if reply[0] == b"message":
                pushes.append((reply[1].decode().rpartition(":")[2], reply[2].decode()))
        return pushes
