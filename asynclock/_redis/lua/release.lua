-- Ends a claim, whether it holds or waits, and lets in whoever is next.
-- Returns 1 if it held under this fence, -1 if that hold was revoked, and otherwise 0.
-- If there are pushes for the holder's own process, returns {that, push, ...}.
-- Fence 0 withdraws a claim that nobody used, to which min_hold does not apply.

local token, fence = ARGV[1], tonumber(ARGV[2])

if load_holders() then return 0 end
local claim = find_holder(token)
local outcome = 0
if not claim then
  dequeue(token)
else
  if claim.fence == fence then outcome = claim.state == 'revoked' and -1 or 1 end
  if fence > 0 and claim.state ~= 'revoked' and claim.since + claim.min_hold > now then
    claim.state = 'released'
    update_holder(claim)
  else
    drop_holder(claim)
  end
end
reply = {outcome, client = claim and claim.client}
advance(nil, true)
return reply[2] and reply or outcome
