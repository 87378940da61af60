-- The common case of acquire.lua on a name in demand, ahead of all else for the same reason: a
-- first request for a mutex that is held, from a process that has a waiter there already.

if ARGV[3] == 'follow' and ARGV[4] == '1' then
  local queue_key, waiters_key, token, terms = KEYS[4], KEYS[5], ARGV[1], ARGV[2]
  local ttl = terms:match('^[^ ]+ exclusive (%d+)')
  local holder = ttl and redis.pcall('GET', KEYS[1])
  local held_until = type(holder) == 'string' and holder:match('^asynclock1 [^ ]+ %l+ %d+ %d+ (%d+)')
  if held_until then
    local clock = redis.call('TIME')
    local place = clock[1] .. ('00000' .. clock[2]):sub(-6)
    local now = place:sub(1, -4)
    if now + 0 <= held_until + 0 and place + 0 > ARGV[5] + 0 then
      local record = 'asynclock1 ' .. token .. ' waiting 0 ' .. now .. ' '
        .. string.format('%.0f', now + ttl) .. ' 1 ' .. terms
      if redis.call('HSET', waiters_key, token, record, 'asynclock2', '') == 1 then
        redis.call('ZADD', queue_key, 'NX', place, token)
        return {'following', place + 0}
      end
      redis.call('HDEL', waiters_key, token, 'asynclock2') -- the queue is new, and needs an alarm
    end
  end
end
