"""The library's Lua scripts on a real server, under a clock that the test sets."""

from asynclock._redis.keys import channel_of, keys_of

PREFIX, NAME = b"asynclock:", "name"
KEYS = keys_of(PREFIX, NAME)
START = 4_000_000_000_000  # so far ahead that the server expires nothing by its own clock

_EXPIRY = """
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
# Goes before an unchanged script, and answers the three commands that depend on the time.
_CLOCK = """
local redis = setmetatable({}, {__index = real})
local time = tonumber(real.call('GET', 'clock'))
function redis.call(command, ...)
  local key, life = ...
  if command == 'TIME' then return {math.floor(time / 1000), time % 1000 * 1000} end
  if command == 'PEXPIRE' then return real.call('PEXPIREAT', key, time + life) end
  if command ~= 'PTTL' then return real.call(command, ...) end
  local ends = expires_at(key)
  return ends < 0 and ends or ends - time
end
"""
_SET_CLOCK = """
redis.call('SET', 'clock', ARGV[1])
for _, key in ipairs(KEYS) do
  local ends = expires_at(key)
  if ends >= 0 and ends < tonumber(ARGV[1]) then redis.call('DEL', key) end
end
"""


class Scripted:
    """Runs scripts on one name, and listens on the channels of `clients`."""

    def __init__(self, admin):
        self.admin = admin
        self._listener = admin.connection_pool.get_connection()
        self._hashes = {}

    def reset(self):
        self.admin.flushall()
        self._tell_listener("UNSUBSCRIBE")
        self.set_clock(START)

    def set_clock(self, now):
        self.admin.eval(_EXPIRY + _SET_CLOCK, len(KEYS), *KEYS, now)

    def run(self, script, *arguments):
        if script not in self._hashes:
            self._hashes[script] = self.admin.script_load(
                (_EXPIRY + _CLOCK).encode() + script.source
            )
        return self.admin.evalsha(self._hashes[script], len(KEYS), *KEYS, *arguments)

    def set_connected(self, client, connected):
        channel = channel_of(PREFIX, client.encode())
        self._tell_listener("SUBSCRIBE" if connected else "UNSUBSCRIBE", channel)

    def pushes(self):
        """The (client, message) pairs that have been published since the last call."""
        return self._tell_listener("PING")

    def _tell_listener(self, *command):
        self._listener.send_command(*command)
        if command != ("PING",):
            self._listener.send_command("PING")
        pushes = []
        while (reply := self._listener.read_response()) not in ("PONG", ["pong", ""]):
            if reply[0] == "message":
                pushes.append((reply[1].rpartition(":")[2], reply[2]))
        return pushes
