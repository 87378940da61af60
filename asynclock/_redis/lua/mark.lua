-- Replaces a server's mark if it is still what the caller read, and returns what it is now. As
-- the first script on a connection, it also finds out what the others would miss.

local key, expected, mark = KEYS[1], ARGV[1], ARGV[2]

local time = redis.pcall('TIME')
if time.err then return redis.error_reply('MISSING TIME in scripts (' .. time.err .. ')') end
local stored = redis.call('GET', key) or ''
if stored == expected then
  local outcome = redis.pcall('SET', key, mark)
  if outcome.err then return 'unwritable' end
  stored = mark
end
if stored ~= '' then
  local outcome = redis.pcall('SET', key, stored, 'NX', 'PXAT', '9999999999999')
  if type(outcome) == 'table' and outcome.err and outcome.err:lower():find('syntax') then
    return redis.error_reply('MISSING the PXAT option of SET')
  end
end
return stored
