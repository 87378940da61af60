-- Extends a hold, and returns its new life in milliseconds, 'gone' or 'revoked'.
--
-- It is given as few keys as will do, so that it works while a slot migrates: the backup key only
-- for a backed claim, and the fence key only to adopt a fence that was agreed across several names
-- or servers. protocol.extend_request explains the arguments.

local token, fence, terms, agreed = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local adopted, held_for = tonumber(agreed), tonumber(ARGV[5])

if load_holders() then return 'gone' end
local claim = find_holder(token)
-- Under another fence the token is a stray replay's, and someone may have held in between.
if not claim or (claim.fence ~= fence and claim.fence ~= adopted) then return 'gone' end
if claim.state == 'revoked' then return 'revoked' end
if claim.state ~= 'held' or claim.expires < now then return 'gone' end

local promised = claim.expires
if terms ~= '' and terms ~= claim.terms then
  claim = new_claim(token, 'held', claim.fence, claim.since, 0, claim.serial, terms)
end
claim.fence = adopted or fence
if held_for then claim.since = now - held_for end
renew(claim, promised)
update_holder(claim)
if adopted and claim.fence > tonumber(redis.call('GET', fence_key) or 0) then
  redis.call('SET', fence_key, agreed)
end
return claim.expires - now
