-- Reads a page of holders from `cursor`, and a page of waiters from the place `after`. An empty
-- argument skips that part. protocol.read_page explains the reply.

local cursor, after = ARGV[1], ARGV[2]
local WAITERS = 128

local not_a_lock = load_holders()
if not_a_lock then return not_a_lock end

local holders, waiters, size = {}, {}, held.count
if cursor ~= '' then
  holders, cursor = page_of_holders(cursor)
  holders, cursor = rows_of(holders, #holders), cursor == '0' and '' or cursor
end
if after ~= '' then
  local page = redis.call('ZRANGEBYSCORE', queue_key, after, '+inf', 'WITHSCORES', 'LIMIT', 0, WAITERS)
  for index = 1, #page, 2 do
    local record = redis.call('HGET', waiters_key, page[index])
    local claim = record and decode(record)
    if claim and waits_until(claim) >= now then waiters[#waiters + 1] = record end
  end
  after = #page < 2 * WAITERS and '' or '(' .. text(page[#page] + 0)
  if after ~= '' then size = size + redis.call('HLEN', waiters_key) - 1 end
end
return {now, foreign_ttl(), holders, waiters, cursor, after, size}
