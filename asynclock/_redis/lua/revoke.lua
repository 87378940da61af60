-- Tells every holder to stop. Each keeps others out until it releases or its lease runs out.
-- Returns how many there were.

local not_a_lock = load_holders()
if not_a_lock then return not_a_lock end

drop_expired_holders()
local holders = all_holders()
for _, claim in ipairs(holders) do
  if claim.state == 'released' or claim.state == 'offered' then -- nothing runs under these
    drop_holder(claim)
  else
    claim.state = 'revoked'
    update_holder(claim)
    push(claim.client, 'revoked ' .. claim.token)
  end
end
advance(nil, true)
return #holders
