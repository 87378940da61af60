-- Takes the name, joins its queue, or renews a place there.
-- Returns {fence, life} for a grant, 0 if this token's hold has been ended, -1 if the name is
-- busy and the caller does not queue, -2 for a grant that must be taken up by asking again, and
-- otherwise the milliseconds after which to look again.

local token, serial, may_queue, terms = ARGV[1], ARGV[2], ARGV[3] == '1', ARGV[4]

local not_a_lock = load_holders()
if not_a_lock then return not_a_lock end

local claim = new_claim(token, 'waiting', 0, now, 0, serial, terms)
claim.expires = now + claim.ttl

-- Only a request after the first can find its own token.
local waiting = serial ~= '1' and redis.call('ZSCORE', queue_key, token)
  and redis.call('HGET', waiters_key, token)
if waiting then
  claim.since = decode(waiting).since
  redis.call('HDEL', waiters_key, '') -- no change, but see update_holder
  redis.call('HSET', waiters_key, token, encode(claim))
end

local look = advance(claim.client)

local mine = find_holder(token)
if mine then
  if mine.state == 'revoked' or mine.state == 'released' then return 0 end
  claim.state, claim.fence = 'held', mine.fence
  claim.since = mine.state == 'offered' and now or mine.since
  claim.expires = capped(claim, claim.expires)
  update_holder(claim) -- a replay must write too, or WAIT would have nothing to wait for
  return {claim.fence, claim.expires - now}
end

if not waiting then
  local counted = tonumber(claim.mode) or tonumber(held.mode or '')
  if counted and held.count > 0 and held.mode ~= claim.mode and held.mode ~= 'foreign' then
    return redis.error_reply('OTHERKIND ' .. held.mode)
  end
  if not look and fits(claim.mode) then
    grant(claim)
    if claim.state == 'offered' then return -2 end
    return {claim.fence, claim.expires - now}
  end
  if not may_queue then return -1 end
  local last = redis.call('ZRANGE', queue_key, '-1', '-1', 'WITHSCORES')[2]
  redis.call('ZADD', queue_key, 'NX', (last or 0) + 1, token)
  redis.call('HSET', waiters_key, token, encode(claim))
end

-- The waiter renews before half its ttl is over, so no alarm need be later than that. Grants
-- last longer, which is why a hand-off seldom has to tell anyone but the next holder.
look = math.min(look or held.look, now + math.floor(claim.ttl / 2))
local first_alarm = redis.call('ZADD', alarms_key, text(look), claim.client) == 1
local left = redis.call('PTTL', queue_key)
if first_alarm or left <= claim.ttl then
  redis.call('ZREMRANGEBYSCORE', alarms_key, '-inf', now - 1)
  for _, key in ipairs({queue_key, waiters_key, alarms_key}) do
    redis.call('PEXPIRE', key, math.max(left, math.floor(claim.ttl * 1.1)))
  end
end
return math.max(look - now, 1)
