"""Adds a card's faults up by symptom, so that repeats read as one pattern."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import structs

from gpuwatch.model.cards import FaultPattern
from gpuwatch.model.finding import SEVERITY_RANK
from gpuwatch.store.cards import FaultCount, XidCount

_SPELLINGS = {"xid": "Xid", "sxid": "SXid", "pcie": "PCIe", "nvlink": "NVLink", "ecc": "ECC", "sram": "SRAM"}


def symptom_title(symptom: str) -> str:
    """`Xid 94` for xid_94, and `Row remap failed` for row_remap_failed."""
    title = re.sub(r"[a-z]+", lambda word: _SPELLINGS.get(word[0], word[0]), symptom).replace("_", " ")
    return title[:1].upper() + title[1:]


def patterns_by_card(faults: Iterable[FaultCount], xids: Iterable[XidCount]) -> dict[str, tuple[FaultPattern, ...]]:
    found: dict[str, dict[str, FaultPattern]] = defaultdict(dict)
    for row in faults:
        for symptom in row.symptoms.split():
            known = found[row.uuid].get(symptom)
            found[row.uuid][symptom] = FaultPattern(
                symptom=symptom,
                title=symptom_title(symptom),
                severity=max(row.severity, known.severity, key=SEVERITY_RANK.__getitem__) if known else row.severity,
                count=row.alerts + (known.count if known else 0),
                first_at=min(row.first_at, known.first_at) if known else row.first_at,
                last_at=max(row.last_at, known.last_at) if known else row.last_at,
            )
    # One alert may stand for many Xids. An Xid that raised no alert, being ignored, makes no pattern.
    for each in xids:
        if known := found.get(each.uuid, {}).get(f"xid_{each.code}"):
            count, last_at = max(known.count, each.events), max(known.last_at, each.last_at)
            found[each.uuid][known.symptom] = structs.replace(known, count=count, last_at=last_at)
    return {
        uuid: tuple(sorted(patterns.values(), key=lambda pattern: (-SEVERITY_RANK[pattern.severity], -pattern.count)))
        for uuid, patterns in found.items()
    }
