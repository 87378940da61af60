-- Reads a name. Returns {now, holders, waiters, PTTL of another library's key or -2}, where a
-- claim is {state, fence, since, end of its hold or place, terms}.

local queue_key, waiters_key, with_waiters = KEYS[3], KEYS[4], ARGV[1] == '1'

local not_a_lock = load_holders()
if not_a_lock then return not_a_lock end

local holders, waiters = {}, {}
for _, claim in ipairs(all_holders()) do
  if next_look(claim) then
    holders[#holders + 1] = {claim.state, claim.fence, claim.since, (hold_ends(claim)), claim.terms}
  end
end
for _, token in ipairs(with_waiters and redis.call('ZRANGE', queue_key, 0, -1) or {}) do
  local claim = decode(redis.call('HGET', waiters_key, token) or '')
  if claim and claim.expires >= now then
    waiters[#waiters + 1] = {claim.state, 0, claim.since, claim.expires, claim.terms}
  end
end
return {now, holders, waiters, held.mode == 'foreign' and redis.call('PTTL', lock_key) or -2}
