"""Turns snapshots into alerts, for live, replayed and simulated nodes and clusters. It has no I/O and no clock."""
