-- The claims that wait, and the one rule that lets them in. Follows holders.lua.
--
-- A waiter's score is its place, which its process remembers. So a waiter that cannot be served
-- now, because its process is disconnected or overdue, is simply dropped: it returns to the same
-- place when it asks again.
--
-- Invariant: no script does more than STEPS of work on the queue. If more is left, the waiting
-- processes are told to look at once, and their requests carry on with it.
--
-- Invariant: no process's alarm is later than the time at which the queue may next move with no
-- push to say so. If more than STEPS processes wait, that many are told, and any one can move it.

local queue_key, waiters_key, alarms_key, renewals_key = KEYS[4], KEYS[5], KEYS[6], KEYS[7]
local STEPS = 64

-- The claim that this script was called for. Its own news is the reply, and needs no push.
local caller = nil
-- If a script sets this, pushes for that client are added to it, to travel in the reply.
local reply = nil

local function push(client, message)
  if client == '-' then return end
  if reply and client == reply.client then
    reply[#reply + 1] = message
  else
    redis.pcall('PUBLISH', channel(client), message)
  end
end

-- A mutex, a read-write lock and a semaphore differ only here.
local function fits(claim)
  if held.count == 0 then return true end
  -- Only backed claims are renewed in the backup key, and none may prolong one that is just stale.
  if held.key == backup_key and (not claim.backed or held.look <= now) then return false end
  local limit = tonumber(claim.mode)
  if not limit then return claim.mode == 'read' and held.mode == 'read' end
  if not tonumber(held.mode) then return false end
  return held.count + held.extra + claim.permits <= limit
end

local function grant(claim)
  claim.fence = now_us
  local last = tonumber(redis.call('SET', fence_key, text(now_us), 'GET') or 0)
  if last >= now_us then
    claim.fence = last + 1
    redis.call('SET', fence_key, text(claim.fence))
  end
  -- A frozen waiter or a stray request must not get the longer holds: those start on an answer.
  claim.state = (claim.stall_grace > 0 or claim.min_hold > 0) and 'offered' or 'held'
  claim.since = now
  claim.expires = capped(claim, claim.expires)
  add_holder(claim)
end

local function delete_queue()
  redis.call('DEL', queue_key, waiters_key, alarms_key, renewals_key)
end

local function dequeue(token)
  redis.call('ZREM', queue_key, token)
  redis.call('HDEL', waiters_key, token)
end

local function withdraw(token)
  dequeue(token)
  if redis.call('EXISTS', queue_key) == 0 then delete_queue() end
end

local function process_of(claim)
  return claim.token:match('^[^.]*')
end

-- One waiter of a process renews for all that it has on the name.
local renewals = {}
local function waits_until(claim)
  if claim.expires - now >= claim.ttl / 2 then return claim.expires end
  local process = process_of(claim)
  renewals[process] = renewals[process] or math.floor(tonumber(redis.call('ZSCORE', renewals_key, process) or 0))
  return math.max(claim.expires, math.min(renewals[process], now + claim.ttl))
end

-- The grant inherits the expiry of the waiter's last renewal, and the push names that renewal, so
-- a late push cannot meet a fresh deadline. Under another waiter's renewal it is only an offer.
local function hand_off(claim, expires)
  local renewed, is_own_renewal = claim.expires - claim.ttl, expires == claim.expires
  claim.expires = expires
  grant(claim)
  if claim.token == caller then return end
  local news = is_own_renewal and claim.state or 'offered'
  if news == 'held' and claim.backed then news = 'backed' end
  push(claim.client, news .. ' ' .. claim.token .. ' ' .. claim.serial .. ' '
    .. text(claim.fence) .. ' ' .. text(claim.expires - renewed))
end

-- Reads one page. Until the last, `held.look` stays in the past.
local function drop_expired_holders()
  if held.count == 0 or held.look > now then return end
  local claims, cursor = page_of_holders(held.cursor)
  local soonest = held.count > PAGE and held.soonest or nil
  for _, claim in ipairs(claims) do
    local look = next_look(claim)
    if look then soonest = math.min(soonest or look, look) else drop_holder(claim) end
  end
  if held.count == 0 or held.sole then return end
  held.cursor, held.soonest = cursor, soonest
  if cursor == '0' then held.look, held.soonest = soonest or now, nil end
  redis.call('HSET', held.key, HEADER, header_text())
end

-- Grants from the front while claims fit. Returns nil if nobody is left or the lock is taken
-- whole, and otherwise the time at which to look again for the sake of the first in line.
local function admit_waiters()
  local steps, told = 0, {}
  while steps < STEPS do
    local front = redis.call('ZRANGE', queue_key, '0', '1')
    if not front[1] then return nil end
    local claim = decode(redis.call('HGET', waiters_key, front[1]) or '')
    local expires = claim and waits_until(claim) or 0
    local is_there = expires >= now and connected(claim.client)
    if is_there and not fits(claim) then
      -- If it is unlike the holders, someone behind it may fit once it has expired.
      return (claim.mode ~= held.mode or claim.permits > 1) and expires + 1 or held.look
    end
    if front[2] then dequeue(front[1]) else delete_queue() end
    if is_there then
      hand_off(claim, expires)
    elseif expires >= now and not told[claim.client] then
      -- In a Cluster it may still be listening on the node that had this slot before.
      told[claim.client] = true
      push(claim.client, 'look ' .. lock_key)
    end
    if held.sole or not front[2] then return nil end
    steps = steps + (is_there and 2 or 1)
  end
  return now
end

local function bring_alarms_forward(look)
  local later = redis.call('ZRANGEBYSCORE', alarms_key, '(' .. text(look), '+inf', 'LIMIT', 0, STEPS)
  for _, client in ipairs(later) do
    redis.call('ZADD', alarms_key, text(look), client)
    push(client, 'look ' .. lock_key)
  end
end

-- Moves the queue as far as it can go. Returns the time at which it may next move with no push to
-- say so, or nil if a newcomer need not stand behind anyone. `look_before` is `held.look` as it was
-- loaded.
local function advance(look_before)
  drop_expired_holders()
  local for_first
  if not held.sole and held.mode ~= 'foreign' then for_first = admit_waiters() end
  delete_if_emptied()
  local look = held.look and math.min(held.look, for_first or held.look) or for_first
  if look and (not look_before or look < look_before or for_first == now) then
    bring_alarms_forward(look)
  end
  if for_first or held.sole or held.mode == 'foreign' then return look end
end
