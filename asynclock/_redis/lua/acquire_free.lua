-- The common case of acquire.lua, ahead of all else because it is most of the traffic: a first
-- request for a plain mutex that nobody holds or awaits. Such a request has no serial.

if not ARGV[4] and redis.call('EXISTS', KEYS[1], KEYS[2], KEYS[4]) == 0 then
  local lock_key, fence_key, token, terms = KEYS[1], KEYS[3], ARGV[1], ARGV[2]
  local clock = redis.call('TIME')
  local fence = clock[1] .. ('00000' .. clock[2]):sub(-6)
  local now = fence:sub(1, -4)
  local last = redis.call('SET', fence_key, fence, 'GET')
  if last and tonumber(last) >= tonumber(fence) then
    fence = string.format('%.0f', last + 1)
    redis.call('SET', fence_key, fence)
  end
  local expires = string.format('%.0f', now + terms:match(' exclusive (%d+)'))
  redis.call('SET', lock_key, 'asynclock1 ' .. token .. ' held ' .. fence .. ' ' .. now .. ' '
    .. expires .. ' 1 ' .. terms, 'PXAT', expires)
  return tonumber(fence)
end
