-- Extends a hold. Returns its new life in milliseconds, 0 if it is gone, -1 if it is revoked.
-- Touches the lock key alone, so that it works while a slot migrates, unless it is also asked
-- to adopt a fence that was agreed across several names or servers.

local token, fence, adopted = ARGV[1], tonumber(ARGV[2]), ARGV[3]

if load_holders() then return 0 end
local claim = find_holder(token)
-- Under another fence the token is a stray replay's, and someone may have held in between.
if not claim or (claim.fence ~= fence and claim.fence ~= tonumber(adopted or '')) then return 0 end
if claim.state == 'revoked' then return -1 end
if claim.state ~= 'held' or claim.expires < now then return 0 end

claim.fence = tonumber(adopted or fence)
claim.expires = capped(claim, now + claim.ttl)
update_holder(claim)
if adopted and claim.fence > tonumber(redis.call('GET', fence_key) or 0) then
  redis.call('SET', fence_key, adopted)
end
return claim.expires - now
