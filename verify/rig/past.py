"""Gives new servers a past, so that nobody has to wait out their first pause."""

import itertools
import json

from asynclock import Lock, Store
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
        for server in primaries:
            async with Lock(store, _name_on(site, server), wait=None):
                pass
    for server in primaries:
        # A Cluster node has several copies, of which some may be reserved and never written.
        copies = server.admin.keys("*\0server:epoch")
        keys = [key for key in copies if server.admin.hexists(key, "record")]
        assert keys, f"{server} has no record of an epoch"
        for key in keys:
            _backdate(server.admin, key)


def _name_on(site, server):
    names = (f"first use {number}" for number in itertools.count())
    if isinstance(site, Cluster):
        names = (name for name in names if site.primary(f"asynclock:{name}") is server)
    return next(names)


def _backdate(admin, key):
    fields = admin.hgetall(key)
    epoch = json.loads(fields["record"])
    epoch |= {time: epoch[time] - AGE for time in ("began", "lineage_began")}
    admin.hset(key, "record", json.dumps(epoch))
    # A roll call would wait for the store that wrote the record.
    for name, value in fields.items():
        if value.startswith("member "):
            admin.hdel(key, name)
