-- Claims, and the lock key that stores those that hold. Every script starts with this file.
-- docs/keys.md describes the format. Times are server milliseconds.

local lock_key, fence_key = KEYS[1], KEYS[2]
local FORMAT = 'asynclock1'
local POLL = 50

local clock = redis.call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)

-- Numbers as text. Lua's own conversion corrupts large ones, and any conversion is slow.
local texts = {[0] = '0'}
local function text(number)
  texts[number] = texts[number] or string.format('%.0f', number)
  return texts[number]
end

local function new_claim(token, state, fence, since, expires, serial, terms)
  local client, mode, ttl, grace, min_hold, max_hold =
    terms:match('^([^ ]+) ([^ ]+) (%d+) (%d+) (%d+) (%d+) ')
  return {
    token = token, state = state, fence = fence + 0, since = since + 0, expires = expires + 0,
    serial = serial, terms = terms, client = client, mode = mode,
    ttl = ttl + 0, grace = grace + 0, min_hold = min_hold + 0, max_hold = max_hold + 0,
  }
end

local function decode(record)
  local token, state, fence, since, expires, serial, terms =
    record:match('^asynclock1 ([^ ]+) (%l+) (%d+) (%d+) (%d+) (%d+) ()')
  return token and new_claim(token, state, fence, since, expires, serial, record:sub(terms))
end

local function encode(claim)
  return 'asynclock1 ' .. claim.token .. ' ' .. claim.state .. ' ' .. text(claim.fence) .. ' '
    .. text(claim.since) .. ' ' .. text(claim.expires) .. ' ' .. claim.serial .. ' ' .. claim.terms
end

local function channel(client)
  return fence_key:match('^(.*){') .. 'wake:' .. client
end

-- A client that cannot subscribe ('-'), or that we may not ask about, counts as connected.
local function connected(client)
  if client == '-' then return true end
  local reply = redis.pcall('PUBSUB', 'NUMSUB', channel(client))
  return reply[2] ~= 0
end

local function capped(claim, time)
  if claim.max_hold == 0 then return time end
  return math.min(time, claim.since + claim.max_hold)
end

-- Until when a holder keeps others out: for sure, and as long as it stays connected.
local function hold_ends(claim)
  if claim.state == 'offered' then return claim.expires, claim.expires end
  local floor = claim.state == 'revoked' and 0 or claim.since + claim.min_hold
  if claim.state == 'released' then return floor, floor end
  return math.max(floor, claim.expires), math.max(floor, capped(claim, claim.expires + claim.grace))
end

-- When a holder may next be gone with no push to say so. Nil if it is gone now.
local function next_look(claim)
  local sure, last = hold_ends(claim)
  if now <= sure then
    return claim.client == '-' and math.min(sure + 1, now + POLL) or sure + 1
  end
  if now <= last and connected(claim.client) then return now + POLL end
end

-- What is in the lock key. `look` is never later than any holder's next_look.
local held = {count = 0, mode = nil, look = nil, sole = nil}

local function save_header()
  redis.call('HSET', lock_key, FORMAT, held.mode .. ' ' .. text(held.look))
end

local function drop_holder(claim)
  held.count, held.sole = held.count - 1, nil
  if held.count > 0 then return redis.call('HDEL', lock_key, claim.token) end
  held.mode, held.look = nil, nil
  redis.call('DEL', lock_key)
end

local function save_holder(claim)
  local _, last = hold_ends(claim)
  local look = next_look(claim) or now
  if claim.mode == 'exclusive' then
    held.mode, held.look, held.sole = claim.mode, look, claim
    return redis.call('SET', lock_key, encode(claim), 'PXAT', text(last))
  end
  held.mode, held.look = claim.mode, math.min(held.look or look, look)
  redis.call('HSET', lock_key, claim.token, encode(claim))
  save_header()
  if now + redis.call('PTTL', lock_key) < last then redis.call('PEXPIREAT', lock_key, last) end
end

-- A full Redis lets a script write only after a first write that needs no memory.
local function update_holder(claim)
  if held.sole then
    redis.call('PEXPIRE', lock_key, claim.ttl)
  else
    redis.call('HDEL', lock_key, claim.token)
  end
  save_holder(claim)
end

local function all_holders()
  if held.sole then return {held.sole} end
  local claims = {}
  if held.count > 0 and held.mode ~= 'foreign' then
    for _, record in ipairs(redis.call('HVALS', lock_key)) do
      claims[#claims + 1] = decode(record)
    end
  end
  return claims
end

local function find_holder(token)
  if held.sole then return held.sole.token == token and held.sole or nil end
  if held.count == 0 or held.mode == 'foreign' then return nil end
  local record = redis.call('HGET', lock_key, token)
  return record and decode(record) or nil
end

-- Fills `held` without writing. Returns an error reply if the key is not a lock.
local function load_holders()
  local value = redis.pcall('GET', lock_key)
  if not value then return end
  if type(value) == 'string' then
    local claim = decode(value)
    held.count, held.sole = 1, claim
    held.mode = claim and claim.mode or 'foreign'
    held.look = claim and (next_look(claim) or now) or now + POLL
    return
  end
  local key_type = redis.call('TYPE', lock_key).ok
  if key_type == 'string' then return value end
  local header = key_type == 'hash' and redis.call('HGET', lock_key, FORMAT)
  if not header then return redis.error_reply('NOTALOCK ' .. key_type) end
  local mode, look = header:match('(%S+) (%d+)')
  held.count, held.mode, held.look = redis.call('HLEN', lock_key) - 1, mode, tonumber(look)
end
