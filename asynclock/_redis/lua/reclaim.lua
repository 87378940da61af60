-- Writes a valid lease into a new primary that lacks it, over whatever stale claims are there.
-- Returns its life in milliseconds, 'gone', 'revoked', or 'again' if the slot has had a grant since
-- `before`. epoch/rules.py says why that makes a late request harmless. It returns 'unbacked' if the claim
-- must be sent again with a backup.

local token, fence, terms = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local before, held_for = tonumber(ARGV[4]), tonumber(ARGV[5])

if load_holders() or held.mode == 'foreign' then return 'gone' end
local mine = find_holder(token) or held.sole
if mine and mine.fence == fence and mine.state == 'revoked' then return 'revoked' end
-- Its own process has released or detached it since this request left.
if mine and mine.fence == fence and (mine.state == 'released' or mine.state == 'detached') then
  return 'gone'
end
-- Its group has agreed on a greater fence since this request left.
local is_there = mine and mine.token == token
if is_there and mine.fence > fence then return 'again' end

local claim = new_claim(token, 'held', fence, now - held_for, 0, '1', terms)
local may_share = (claim.mode == 'read' and held.mode == 'read') or (tonumber(claim.mode) and tonumber(held.mode or ''))
local last_fence = tonumber(redis.call('GET', fence_key) or 0)
if has_had_grant(last_fence, before, token, not may_share) then return 'again' end

renew(claim, is_there and mine.expires or 0)
if claim.expires <= now then return 'gone' end

-- Stale data may have the holders only in the backup key, where only a backed claim is renewed.
drop_expired_holders()
if held.key == backup_key and not held.sole and not claim.backed then return 'unbacked' end
mine = find_holder(token)

withdraw(token) -- stale data may have it as a waiter
if mine then drop_holder(mine) end
if held.count > 0 and not may_share then set_emptied(true) end
-- Stale holders beyond a semaphore's limit only expire. But a stale ticket could be resumed.
if not fits(claim) then
  for _, other in ipairs((page_of_holders('0'))) do
    if other.state == 'detached' then drop_holder(other) end
  end
end
delete_if_emptied()
add_holder(claim)
if fence > last_fence then redis.call('SET', fence_key, ARGV[2]) end
return claim.expires - now
