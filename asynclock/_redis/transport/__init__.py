"""Connections, topologies and replication. Only `adapter` knows a client library."""
