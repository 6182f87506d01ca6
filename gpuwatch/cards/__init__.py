"""A record for each card, which follows it from node to node: its identity, counters and faults."""
