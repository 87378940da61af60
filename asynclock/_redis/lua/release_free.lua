-- The common case of release.lua, ahead of all else because it is most of the traffic:
-- a mutex with no min_hold, held by the caller and awaited by nobody.

do
  local lock_key, queue_key, token, fence = KEYS[1], KEYS[3], ARGV[1], ARGV[2]
  if redis.call('EXISTS', queue_key) == 0 then
    local record = redis.pcall('GET', lock_key)
    if type(record) == 'string' then
      local holder, held_under = record:match('^asynclock1 (%S+) held (%d+) %d+ %d+ %d+ %S+ %l+ %d+ %d+ 0 ')
      if holder == token and held_under == fence then
        return redis.call('DEL', lock_key)
      end
    end
  end
end
