-- Reads a value, or writes it if one is given, unless a newer fence has been here.
-- Returns {1, value} or {0, the newer fence}.

local key, fence, value = KEYS[1], ARGV[1], ARGV[2]

local newest = redis.call('HGET', key, 'fence')
if newest and tonumber(newest) > tonumber(fence) then return {0, newest} end
if value then
  redis.call('HSET', key, 'fence', fence, 'value', value)
  return {1, false}
end
redis.call('HSET', key, 'fence', fence)
return {1, redis.call('HGET', key, 'value')}
