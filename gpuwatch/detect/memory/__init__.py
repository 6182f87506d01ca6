"""Findings about memory that is going to run out.

Healthy jobs sit at 98% of a card, so memory is judged by how it moves and not by how full the card is. Each process has
a `history` in each of the `pools` that it uses. `trend` finds a steady climb in that history, and `growth` decides
whether to report it. The time left is the pool's room divided by the summed rate of every process that grows there.
`squeeze` and `headroom` cover jobs that are at risk though nothing climbs.
"""
