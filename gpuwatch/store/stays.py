"""When users and jobs were on each node, or may have been because the node had stopped reporting."""

import json
import math
from collections.abc import Sequence

from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, DAY
from gpuwatch.store.user_jobs import NodeSpan

# A job whose node fell silent this long before a period is no longer looked for, which bounds the rows that are read.
_MAX_SILENCE_SECONDS = 31 * DAY


def find_stays(db: Connection, row_ids: Sequence[int], since: float, until: float) -> list[NodeSpan]:
    """Each job's time on each node, where it overlaps the period.

    A stay ends at the node's first record without the job. While there is no such record, its end is infinite.
    """
    rows = db.conn.execute(
        "select name, first,"
        " (select min(max(start, last + 1)) from received where node = nodes.id and stop >= last + 1)"
        f" from (select node, min(first_seen) first, max(last_seen) last from {DAILY_USAGE_BY_USER_JOB}"
        f" where tenant in {EACH} and start between ? and ? group by tenant, node) join nodes on nodes.id = node",
        (json.dumps(row_ids), since - _MAX_SILENCE_SECONDS, until + DAY),
    )
    stays = (NodeSpan(node, first, math.inf if end is None else end) for node, first, end in rows)
    return [stay for stay in stays if stay.since < until and stay.until > since]
