-- The claims that wait, and the one rule that lets them in. Follows holders.lua.
--
-- While a Cluster slot migrates, touching a key that was just emptied fails the script
-- halfway. So a grant is stored before it is announced, and callers simply try again.

local queue_key, waiters_key, alarms_key = KEYS[3], KEYS[4], KEYS[5]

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
local function fits(mode)
  if held.count == 0 then return true end
  if mode ~= held.mode or mode == 'exclusive' then return false end
  return mode == 'read' or held.count < tonumber(mode)
end

local function grant(claim)
  claim.fence = math.max((redis.call('GET', fence_key) or 0) + 1, now_us)
  redis.call('SET', fence_key, text(claim.fence))
  -- A frozen waiter or a stray request must not get the longer holds: those start on an answer.
  claim.state = (claim.grace > 0 or claim.min_hold > 0) and 'offered' or 'held'
  claim.since = now
  claim.expires = capped(claim, claim.expires)
  held.count = held.count + 1
  save_holder(claim)
end

local function dequeue(token)
  redis.call('ZREM', queue_key, token)
  redis.call('HDEL', waiters_key, token)
  if redis.call('EXISTS', queue_key) == 0 then redis.call('DEL', alarms_key) end
end

local function hand_off(claim)
  -- The grant inherits the expiry of the waiter's last renewal, and the push names that
  -- renewal, so a late push cannot meet a fresh deadline.
  local renewed = claim.expires - claim.ttl
  grant(claim)
  push(claim.client, claim.state .. ' ' .. claim.token .. ' ' .. claim.serial .. ' '
    .. text(claim.fence) .. ' ' .. text(claim.expires - renewed))
  dequeue(claim.token)
end

local function drop_expired_holders()
  if held.count == 0 or held.look > now then return end
  local soonest
  for _, claim in ipairs(all_holders()) do
    local look = next_look(claim)
    if look then soonest = math.min(soonest or look, look) else drop_holder(claim) end
  end
  held.look = soonest
  if soonest and not held.sole then save_header() end
end

-- Grants from the front while claims fit. Returns the first connected waiter that does not.
local function admit_waiters(caller)
  local position, is_connected = 0, {[caller or '-'] = true}
  while true do
    local token = redis.call('ZRANGE', queue_key, text(position), text(position))[1]
    if not token then return nil end
    local record = redis.call('HGET', waiters_key, token)
    local claim = record and decode(record)
    if not claim or claim.expires < now then
      dequeue(token)
    else
      if is_connected[claim.client] == nil then
        is_connected[claim.client] = connected(claim.client)
        -- In a Cluster it may still be listening on the node that had this slot before.
        if not is_connected[claim.client] then push(claim.client, 'look ' .. lock_key) end
      end
      if not is_connected[claim.client] then
        position = position + 1
      elseif not fits(claim.mode) then
        return claim
      else
        hand_off(claim)
        if held.mode == 'exclusive' then return nil end
      end
    end
  end
end

-- Moves the queue as far as it can go. Returns when it may next move with no push to say so,
-- or nil if a newcomer need not stand behind anyone. A process whose alarm is set for later
-- than that is told to look again.
local function advance(caller, holders_changed)
  drop_expired_holders()
  local blocker
  if held.mode ~= 'exclusive' and held.mode ~= 'foreign' then
    if redis.call('EXISTS', queue_key) == 0 then return nil end
    blocker = admit_waiters(caller)
  elseif not holders_changed then
    return held.look
  end
  if held.count == 0 then return nil end
  local look = held.look
  if blocker and held.mode == 'read' then look = math.min(look, blocker.expires + 1) end
  for _, client in ipairs(redis.call('ZRANGEBYSCORE', alarms_key, '(' .. text(look), '+inf')) do
    redis.call('ZADD', alarms_key, look, client)
    push(client, 'look ' .. lock_key)
  end
  if blocker or held.mode == 'exclusive' or held.mode == 'foreign' then return look end
end
