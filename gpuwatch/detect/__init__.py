"""Turns attributed snapshots into findings. No I/O and no clock."""
