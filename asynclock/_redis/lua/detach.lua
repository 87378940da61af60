-- Moves a hold from its token to a ticket, under which nobody renews it, for `ttl`.

local token, fence, ticket, ttl = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])

if load_holders() then return 'gone' end
local look_before = held.look
local claim = find_holder(token) or find_holder(ticket)
if not claim or claim.fence ~= fence then return 'gone' end
if claim.state == 'revoked' then return 'revoked' end
if claim.state == 'detached' then return 'detached' end
if claim.state ~= 'held' or claim.expires < now then return 'gone' end

redis.call('HDEL', waiters_key, '') -- no change, but see update_holder
drop_holder(claim)
claim.token, claim.state, claim.expires = ticket, 'detached', now + ttl
add_holder(claim)
advance(look_before)
return 'detached'
