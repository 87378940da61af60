-- The common case of release.lua, ahead of all else because it is most of the traffic: a plain
-- mutex, held by the caller and awaited by nobody. Such a request has no third argument.

if not ARGV[3] and redis.call('EXISTS', KEYS[4]) == 0 then
  local record, start = redis.pcall('GET', KEYS[1]), 'asynclock1 ' .. ARGV[1] .. ' held ' .. ARGV[2] .. ' '
  if type(record) == 'string' and record:sub(1, #start) == start then
    redis.call('DEL', KEYS[1])
    return 'released'
  end
end
