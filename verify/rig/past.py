"""Gives new servers a past, so that nobody has to wait out their first pause."""

import json

from asynclock import Store
from verify.rig.topologies import Cluster, Topology

AGE = 3600


async def skip_first_pause(site, **options):
    """Make a `Server` or a topology look as if asynclock had first used it an hour ago.

    Call it before any store connects. Stores keep their default settings, and every later restart,
    flush or failover has its full pause. `options` go to the client of that first use.
    """
    if isinstance(site, Cluster):
        client, primaries = Cluster.client(site, **options), site.primaries()
    else:
        primary = site.primary("") if isinstance(site, Topology) else site
        client, primaries = primary.client(**options), [primary]
    async with Store(client, restart_grace=0) as store:
        await store.ready()
    for server in primaries:
        keys = server.admin.keys("*\0server:epoch")
        assert keys, f"{server} has no record of an epoch"
        for key in keys:
            _backdate(server.admin, key)


def _backdate(admin, key):
    fields = admin.hgetall(key)
    epoch = json.loads(fields["record"])
    epoch |= {time: epoch[time] - AGE for time in ("began", "lineage_began")}
    admin.hset(key, "record", json.dumps(epoch))
    # A roll call would wait for the store that wrote the record.
    for name, value in fields.items():
        if value.startswith("member "):
            admin.hdel(key, name)
