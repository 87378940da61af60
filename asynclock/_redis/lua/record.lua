-- A claim, and the line of text that stores it. Every script that reads claims includes this.
-- docs/keys.md describes the format, and protocol.py the requests and replies.
--
-- Times are server milliseconds. Every number that a script returns must be an integer, and so
-- must not come from a division: under Lua 5.4 that gives a float, which Dragonfly sends as text.

local lock_key, backup_key, fence_key = KEYS[1], KEYS[2], KEYS[3]
local POLL = 50

local clock = redis.call('TIME')
local now_text = clock[1] .. ('00000' .. clock[2]):sub(-6)
local now_us = now_text + 0
local now = math.floor(now_us / 1000)

-- Numbers as text. Lua's own conversion corrupts large ones, and any conversion is slow.
local texts = {[0] = '0', [now_us] = now_text, [now] = now_text:sub(1, -4)}
local function text(number)
  local known = texts[number]
  if not known then
    known = string.format('%.0f', number)
    texts[number] = known
  end
  return known
end

-- `mode` is 'exclusive', 'read', or a semaphore's limit. `backed` marks a claim made on a server
-- that may evict keys with a TTL.
local function new_claim(token, state, fence, since, expires, serial, terms)
  local client, mode, ttl, stall_grace, min_hold, max_hold, rest =
    terms:match('^([^ ]+) ([^ ]+) (%d+) (%d+) (%d+) (%d+) ()')
  local claim = {
    token = token, state = state, fence = fence + 0, since = since + 0, expires = expires + 0,
    serial = serial, terms = terms, client = client, mode = mode, permits = 1, backed = false,
    is_candidate = terms:byte(rest + 1) ~= 32, -- a name follows the '='
    ttl = ttl + 0, stall_grace = stall_grace + 0, min_hold = min_hold + 0, max_hold = max_hold + 0,
  }
  texts[claim.ttl] = ttl
  -- In format asynclock1, whose tokens do not begin with 'n', a NUL is part of the task's name.
  local tail = token:sub(1, 1) == 'n' and terms:find('\0', rest, true)
  if tail then
    local limit, permits, backed = terms:match('^(%d+) (%d+) (%d) ', tail + 1)
    claim.mode = limit == '0' and mode or limit
    claim.permits, claim.backed = permits + 0, backed == '1'
  end
  return claim
end

local function decode(record)
  local token, state, fence, since, expires, serial, terms =
    record:match('^asynclock1 ([^ ]+) (%l+) (%d+) (%d+) (%d+) (%d+) ()')
  if not token then return nil end
  local claim = new_claim(token, state, fence, since, expires, serial, record:sub(terms))
  texts[claim.expires] = expires
  return claim
end

local function encode(claim)
  return 'asynclock1 ' .. claim.token .. ' ' .. claim.state .. ' ' .. text(claim.fence) .. ' '
    .. text(claim.since) .. ' ' .. text(claim.expires) .. ' ' .. claim.serial .. ' ' .. claim.terms
end

-- The fence key ends in a tag of four letters in braces, NUL and 'fence', which is 12 bytes.
local function channel(client)
  return fence_key:sub(1, -13) .. 'wake:' .. client
end

-- A client that cannot subscribe ('-'), or that we may not ask about, counts as connected.
local connections = {['-'] = true}
local function connected(client)
  if connections[client] == nil then
    connections[client] = redis.pcall('PUBSUB', 'NUMSUB', channel(client))[2] ~= 0
  end
  return connections[client]
end

-- A candidate's term begins or ends. Its election's watchers then read who leads.
local function tell_watchers(claim)
  if claim.is_candidate and connected('watch:' .. lock_key) then
    redis.pcall('PUBLISH', channel('watch:' .. lock_key), 'news ' .. lock_key)
  end
end

local function capped(claim, time)
  if claim.max_hold == 0 then return time end
  return math.min(time, claim.since + claim.max_hold)
end

-- Gives a holder its next life, which never ends before the expiry that it was `promised` last.
-- A request may have been delayed on a connection that its sender has given up. It then brings an
-- older max_hold or date than a later request did, and the holder is counting on the later one.
local function renew(claim, promised)
  if claim.max_hold > 0 then
    claim.since = math.max(claim.since, math.min(promised, now + claim.ttl) - claim.max_hold)
  end
  claim.expires = capped(claim, now + claim.ttl)
end

-- Until when a holder keeps others out: for sure, and as long as it stays connected.
local function hold_ends(claim)
  local state, expires = claim.state, claim.expires
  if state == 'offered' or (claim.min_hold == 0 and claim.stall_grace == 0) then
    return expires, expires
  end
  local floor = state == 'revoked' and 0 or claim.since + claim.min_hold
  if state == 'released' then return floor, floor end
  local sure = math.max(floor, expires)
  if state == 'detached' then return sure, sure end
  return sure, math.max(sure, capped(claim, expires + claim.stall_grace))
end

-- When a holder may next be gone with no push to say so. Nil if it is gone now.
local function next_look(claim)
  local sure, last = hold_ends(claim)
  if now <= sure then
    return claim.client == '-' and math.min(sure + 1, now + POLL) or sure + 1
  end
  if now <= last and (not fence_key or connected(claim.client)) then return now + POLL end
end
