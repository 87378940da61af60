-- Takes the name, joins its queue, renews a place there, or takes over a detached hold.
-- protocol.acquire_request explains the arguments.

local token, terms, how, serial = ARGV[1], ARGV[2], ARGV[3], ARGV[4] or '1'
local place, line_ttl, ticket = tonumber(ARGV[5] or 0), tonumber(ARGV[6] or 0), ARGV[7]

local claim = new_claim(token, 'waiting', 0, now, 0, serial, terms)
claim.expires = now + claim.ttl
caller, connections[claim.client] = token, true

local not_a_lock = load_holders()
if not_a_lock then return not_a_lock end
local look_before = held.look

local function granted()
  if claim.state == 'offered' then return 'again' end
  local life = claim.expires - now
  return life == claim.ttl and claim.fence or {'held', claim.fence, life}
end

-- Returns whether the queue's keys are new. The extra field is there only to tell that.
local function enqueue()
  redis.call('ZADD', queue_key, 'NX', text(place), token)
  return redis.call('HSET', waiters_key, token, encode(claim), 'asynclock2', '') == 2
end

-- Under backed claims a queue gets no TTL, but one that it has been given is kept up.
local function keep_queue(has_new_key)
  local left = redis.call('PTTL', queue_key)
  if (claim.backed and left < 0) or (left > claim.ttl and not has_new_key) then return end
  for _, key in ipairs({queue_key, waiters_key, alarms_key, renewals_key}) do
    redis.call('PEXPIRE', key, math.max(left, math.floor(claim.ttl * 1.1)))
  end
end

-- Even a first request can find its own token, if its retry has overtaken it.
local mine = find_holder(token)
local waiting, outcome = false, 'queued'
if serial ~= '1' and not mine and not ticket then
  local score = redis.call('ZSCORE', queue_key, token)
  local record = score and redis.call('HGET', waiters_key, token)
  waiting = record or (place > 0 and how ~= 'follow')
  if record then
    place, claim.since = math.floor(tonumber(score)), decode(record).since
  elseif waiting then
    outcome, claim.since = 'returned', math.min(math.floor(place / 1000), now)
  end
  if waiting then
    redis.call('HDEL', waiters_key, '') -- no change, but see update_holder
    enqueue()
  end
end

if line_ttl > 0 and redis.call('EXISTS', queue_key) == 1 then
  redis.call('ZREMRANGEBYSCORE', renewals_key, '-inf', text(now - 1))
  keep_queue(redis.call('ZADD', renewals_key, text(now + line_ttl), process_of(claim)) == 1)
end

local look = advance(look_before)

mine = (mine or waiting) and find_holder(token)
if mine then
  if mine.state == 'revoked' or mine.state == 'released' then return 'ended' end
  if not next_look(mine) then return 'again' end -- it has expired, and advance will drop it
  claim.state, claim.fence = 'held', mine.fence
  claim.since = mine.state == 'offered' and now or mine.since
  renew(claim, mine.expires)
  update_holder(claim) -- a replay must write too, or WAIT would have nothing to wait for
  return granted()
end

if ticket then
  local detached = find_holder(ticket)
  if not detached or detached.state ~= 'detached' or detached.expires < now then return 'ended' end
  local is_alike = detached.mode == claim.mode or (tonumber(detached.mode) and tonumber(claim.mode))
  if not is_alike or detached.permits ~= claim.permits then
    return redis.error_reply('OTHERTICKET')
  end
  look_before = held.look
  drop_holder(detached)
  grant(claim)
  advance(look_before)
  return granted()
end

if not waiting then
  if held.count > 0 and held.mode ~= 'foreign' and (not tonumber(claim.mode)) ~= (not tonumber(held.mode)) then
    return redis.error_reply('OTHERKIND ' .. held.mode)
  end
  if not look and fits(claim) then
    grant(claim)
    return granted()
  end
end
look = look or held.look or now

if how == 'try' then
  if look <= now then return 'again' end
  if waiting then
    withdraw(token)
    advance(held.look)
  end
  return {'busy', now, foreign_ttl(), rows_of(page_of_holders('0'), 5)}
end

local is_new_queue = outcome == 'returned'
if not waiting then
  -- A place is the time of arrival, and is behind the last even if the clock has stepped back.
  if how ~= 'follow' then place = redis.call('ZRANGE', queue_key, '-1', '-1', 'WITHSCORES')[2] or 0 end
  place = math.max(now_us, math.floor(place + 1))
  is_new_queue = enqueue()
  if how == 'follow' and not is_new_queue then return {'following', place} end
end

-- The process renews before half the ttl is over, so no alarm need be later than that. Grants
-- last longer, which is why a hand-off seldom has to tell anyone but the next holder.
look = math.min(look, now + math.floor(claim.ttl / 2))
local is_new_alarm = redis.call('ZADD', alarms_key, text(look), claim.client) == 1
if is_new_alarm then redis.call('ZREMRANGEBYSCORE', alarms_key, '-inf', text(math.min(now, look) - 1)) end
keep_queue(is_new_queue or is_new_alarm)
return {outcome, place, math.max(look - now, 0)}
