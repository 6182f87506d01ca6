"""Sorts a batch's spool records into those to store, those to refuse, and those that must wait for a right clock."""

from typing import NamedTuple

from gpuwatch.hub.wire import open_spool_record
from gpuwatch.model.batch import Batch, SpoolRecord
from gpuwatch.store.checks import MAX_FUTURE_SECONDS


class OpenedRecords(NamedTuple):
    records: list[SpoolRecord]
    refused: list[str]  # why each record that is not sound was refused
    deferred: list[int]  # positions in the batch


def open_spool_records(batch: Batch, now: float, retention: float) -> OpenedRecords:
    """Nothing tells the hub whose clock is wrong, so history that it would lose for its date stays with the agent.

    That is history from the hub's future, and history that has expired only because the agent's clock is far behind.
    """
    opened = OpenedRecords([], [], [])
    earliest = now - retention if now - batch.sent_at > MAX_FUTURE_SECONDS else 0
    for position, raw in enumerate(batch.spool_records):
        try:
            record = open_spool_record(raw, batch.sender.node)
        except ValueError as error:
            opened.refused.append(str(error))
            continue
        dates = [rollup.end for rollup in record.rollups] + [each.postmortem.time for each in record.postmortems]
        if dates and (min(dates) < earliest or max(dates) > now + MAX_FUTURE_SECONDS):
            opened.deferred.append(position)
            record = SpoolRecord(changes=record.changes, xids=record.xids, requests=record.requests)
        opened.records.append(record)
    return opened
