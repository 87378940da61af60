"""Picks the kind of router that a deployment needs."""

from collections.abc import Callable
from functools import partial

from .cluster import ClusterMap, ClusterRouter
from .link import User
from .primaries import Knowledge, Primary, SentinelPrimary
from .router import Router
from .stream import Cluster, Deployment, OneAddress, Sentinels


def routers_for(deployment: Deployment, knowledge: Knowledge) -> Callable[[User], Router]:
    """Makes a router for each event loop. They share all that they learn."""
    if isinstance(deployment, Cluster):
        return partial(ClusterRouter, cluster=ClusterMap(knowledge, deployment))
    if isinstance(deployment, Sentinels):
        return partial(Router, primary=SentinelPrimary(knowledge, deployment))
    assert isinstance(deployment, OneAddress)
    return partial(Router, primary=Primary(knowledge, deployment.dial))
