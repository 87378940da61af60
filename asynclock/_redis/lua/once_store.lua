-- Stores a success, tells the waiters, and releases, all in one step. Returns 'stored', 'gone',
-- 'revoked', or 'again' as a reclaim does. successes.py explains the arguments.

local success_key, clock_key = KEYS[8], KEYS[9]
local token, fence, before = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local life, callers_time, is_evicting = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6] == '1'
local channel_stem, done_push, result = ARGV[7], ARGV[8], ARGV[9]
local FURTHEST_AHEAD = 86400000

if redis.call('HGET', success_key, 'fence') == ARGV[2] then return 'stored' end -- a repeat
if load_holders() then return 'gone' end
local look_before = held.look
local claim = find_holder(token)
if claim and claim.fence ~= fence then return 'gone' end
if claim and claim.state == 'revoked' then return 'revoked' end
local is_held = claim and claim.state == 'held' and claim.expires >= now
-- A new primary may lack the claim. The lease then counts for as long as it could be reclaimed.
if not is_held then
  if before == 0 then return 'gone' end
  local last_fence = tonumber(redis.call('GET', fence_key) or 0)
  if has_had_grant(last_fence, before, token, true) then return 'again' end
  -- Under fences from a clock that was ahead, a later run that is over shows only by its success.
  if last_fence > now_us and redis.call('EXISTS', success_key) == 1 then return 'again' end
end

-- The DEL comes first for the reason given at update_holder.
local function write(key, expires, ...)
  redis.call('DEL', key)
  redis.call('HSET', key, 'expires', text(expires), ...)
  if not is_evicting then redis.call('PEXPIREAT', key, text(expires)) end
end

local expires = now + life
if callers_time > 0 then
  expires = expires + math.min(math.max(callers_time - now, 0), FURTHEST_AHEAD)
  local longest = math.max(expires, tonumber(redis.call('HGET', clock_key, 'expires') or 0))
  write(clock_key, longest, 'lag', text(math.max(now - callers_time, 0)))
end
write(success_key, expires, 'fence', ARGV[2], 'result', result)

tell_waiters(alarms_key, channel_stem, done_push)
if claim then drop_holder(claim) else withdraw(token) end
advance(look_before)
return 'stored'
