-- Tells whether a request that speaks for a lease of an earlier primary has come too late.

-- Whether this primary may have made a grant since `before`. That is judged for the whole slot, by
-- its last fence, which is the time of its last grant. But if an earlier primary's clock was ahead
-- of this one's, fences only count up from that one's last, and the name's own holders must tell.
-- If there are more of those than one script reads, the answer is `if_unread`.
local function has_had_grant(last_fence, before, token, if_unread)
  if last_fence <= now_us then return last_fence >= before * 1000 end
  local others, cursor = page_of_holders('0')
  for _, other in ipairs(others) do
    if other.token ~= token and other.since >= before and other.since <= now then return true end
  end
  return cursor ~= '0' and if_unread
end
