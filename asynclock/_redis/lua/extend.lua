-- Extends a hold. Returns its new life in milliseconds, 0 if it is gone, -1 if it is revoked.
-- Touches the lock key alone, so that it works while a slot migrates, unless it is also asked
-- to adopt a fence that was agreed across several names or servers. A third argument, which is
-- that fence or empty, says that the whole is not granted yet: min_hold and max_hold start anew.

local token, fence, agreed = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local adopted = tonumber(agreed or '')

if load_holders() then return 0 end
local claim = find_holder(token)
-- Under another fence the token is a stray replay's, and someone may have held in between.
if not claim or (claim.fence ~= fence and claim.fence ~= adopted) then return 0 end
if claim.state == 'revoked' then return -1 end
if claim.state ~= 'held' or claim.expires < now then return 0 end

claim.fence = adopted or fence
if agreed then claim.since = now end
claim.expires = capped(claim, now + claim.ttl)
update_holder(claim)
if adopted and claim.fence > tonumber(redis.call('GET', fence_key) or 0) then
  redis.call('SET', fence_key, agreed)
end
return claim.expires - now
