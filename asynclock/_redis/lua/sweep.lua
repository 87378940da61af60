-- Clears what dead processes have left of a name, where its keys have no TTL to do that.
-- Returns 'again' if there is more to do.

if load_holders() then return 'swept' end
local look = advance(held.look) or held.look
if held.count == 0 then redis.call('DEL', backup_key) end
if redis.call('EXISTS', queue_key) == 0 then delete_queue() end
return look and look <= now and 'again' or 'swept'
