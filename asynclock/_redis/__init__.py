"""Everything that speaks Redis: keys, scripts, connections and topologies."""
