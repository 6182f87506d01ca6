"""The nodes to drain, the cards by their faults, and one card's whole record."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import NotFound

from gpuwatch.cards.patterns import patterns_by_card
from gpuwatch.cards.registry import CardRegistry
from gpuwatch.knowledge.rma import rma_text
from gpuwatch.knowledge.xids import xid
from gpuwatch.model.cards import (
    LIFETIME_COUNTERS,
    Card,
    CardHistory,
    CardList,
    CardMatches,
    CardSummary,
    FaultPattern,
    UnhealthyNode,
    XidTotal,
)
from gpuwatch.model.finding import SEVERITY_RANK
from gpuwatch.model.verdict import NOT_REPORTING, Verdict, node_verdict
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.cluster import Cluster, LiveNode
from gpuwatch.server.routing import Clock, Download, PageQuery, Routes, page_of
from gpuwatch.store import cards as tables
from gpuwatch.text import natural_order, shortened

routes = Routes()

_UNHEALTHY = ("drain", "degraded")  # in the order in which they are listed
_MAX_FAULTS = 200
_MAX_MATCHES = 16
_MAX_SORTED_COUNT = 999_999


class CardQuery(PageQuery, kw_only=True):
    all: Annotated[bool, Meta(description="Also the cards with no fault on record.")] = False
    q: Annotated[str, Meta(max_length=200, description="Words to find among serials, models, nodes and symptoms.")] = ""


class CardRecordQuery(Struct, kw_only=True):
    format: Annotated[Literal["json", "text"], Meta(description="The text is what a vendor asks for.")] = "json"


@routes.get("/api/v1/cards")
def list_cards(cards: CardRegistry, alerts: AlertManager, cluster: Cluster, clock: Clock, query: CardQuery) -> CardList:
    """The nodes that are to be drained or degraded, and the cards by their faults, worst first."""
    cards.save()
    with cards.database.reading() as db:
        patterns = patterns_by_card(tables.fault_counts(db, None), tables.xid_counts(db, None))
    known, words = cards.cards(), query.q.lower().split()
    found = [card for card in known if query.all or card.uuid in patterns]
    if words:
        found = [card for card in found if _has_words(_search_text(card, patterns.get(card.uuid, ())), words)]
    verdicts = {card.uuid: _verdict(card, cluster, alerts) for card in found}
    keys = {card.uuid: _sort_key(card, verdicts[card.uuid], patterns.get(card.uuid, ())) for card in found}
    found.sort(key=lambda card: keys[card.uuid])
    page, cursor = page_of(found, query, lambda card: keys[card.uuid])
    return CardList(
        now=clock(),
        nodes=_unhealthy_nodes(cluster),
        cards=[
            CardSummary(**structs.asdict(card), verdict=verdicts[card.uuid], patterns=patterns.get(card.uuid, ()))
            for card in map(cards.with_last_seen, page)
        ],
        next=cursor,
        total=len(known),
        total_with_faults=len(patterns),
    )


@routes.get("/api/v1/cards/<name>", media_types=("text/plain",))
def get_card(
    cards: CardRegistry, alerts: AlertManager, cluster: Cluster, clock: Clock, name: str, query: CardRecordQuery
) -> CardMatches | Download:
    """One card's identity, locations, lifetime counters and faults, by its serial number or UUID."""
    cards.save()
    wanted = name.strip().lower()
    found = [card for card in cards.cards() if wanted in (card.uuid.lower(), (card.serial or card.uuid).lower())]
    if not found:
        raise NotFound(f"No card with the serial number or UUID {shortened(name, 80)!r} is on record here.")
    histories = [_history(card, cards, _verdict(card, cluster, alerts)) for card in found[:_MAX_MATCHES]]
    matches = CardMatches(now=clock(), cards=histories, counter_titles=LIFETIME_COUNTERS)
    if query.format == "json":
        return matches
    filename = re.sub(r"[^A-Za-z0-9_-]", "_", f"gpu-{found[0].serial or found[0].uuid}")
    return Download(f"{rma_text(matches)}\n".encode(), "text/plain; charset=utf-8", f"{filename}.txt")


def _history(card: Card, cards: CardRegistry, verdict: Verdict | None) -> CardHistory:
    with cards.database.reading() as db:
        xids, faults = tables.xid_counts(db, card.uuid), tables.faults_of(db, card.uuid, _MAX_FAULTS)
        patterns = patterns_by_card(tables.fault_counts(db, card.uuid), xids)
    return CardHistory(
        **structs.asdict(cards.with_last_seen(card)),
        verdict=verdict,
        patterns=patterns.get(card.uuid, ()),
        faults=tuple(faults),
        xids=tuple(
            XidTotal(code=code, meaning=xid(code).meaning, count=count, first_at=first_at, last_at=last_at)
            for _, code, count, first_at, last_at in xids
        ),
    )


def _verdict(card: Card, cluster: Cluster, alerts: AlertManager) -> Verdict | None:
    node = cluster.get(card.locations[-1].node)
    if node is None:
        return None
    gpu = next((gpu for gpu in node.summary.gpus if gpu.uuid == card.uuid), None)
    if gpu and gpu.verdict:
        return gpu.verdict
    # A card that has vanished, or whose node is down, is in no report. Its alert may still be firing.
    verdict = node_verdict(None, [alert for alert in alerts.firing(node.name) if card.uuid in alert.gpu_uuids])
    if verdict.health == "drain":
        return verdict
    if gpu:
        return NOT_REPORTING
    return None if node.summary.gpus else Verdict(health="unknown", reason=f"No GPU of {node.name} can be read.")


def _unhealthy_nodes(cluster: Cluster) -> list[UnhealthyNode]:
    nodes = [_unhealthy_node(node) for node in cluster.nodes() if node.summary.verdict.health in _UNHEALTHY]
    # A node that nobody has drained yet comes before one that is being seen to.
    return sorted(nodes, key=lambda node: (_UNHEALTHY.index(node.verdict.health), node.scheduler_drain is not None))


def _unhealthy_node(node: LiveNode) -> UnhealthyNode:
    summary, report = node.summary, node.report
    return UnhealthyNode(
        name=node.name,
        verdict=summary.verdict,
        maintenance=summary.maintenance,
        scheduler_drain=summary.scheduler_drain,
        jobs=len({process.job for process in report.processes if not process.system}) if report else None,
    )


def _sort_key(card: Card, verdict: Verdict | None, patterns: Sequence[FaultPattern]) -> str:
    """Cards that are unfit now come first, and then those whose faults were the worst and the most frequent."""
    health = _UNHEALTHY.index(verdict.health) if verdict and verdict.health in _UNHEALTHY else len(_UNHEALTHY)
    mildness = SEVERITY_RANK["critical"] - (SEVERITY_RANK[patterns[0].severity] if patterns else -1)
    rarity = max(0, _MAX_SORTED_COUNT - max((pattern.count for pattern in patterns), default=0))
    location = card.locations[-1]
    return f"{health}{mildness}{rarity:06}{natural_order(location.node)} {location.gpu:03}{card.uuid}"


def _search_text(card: Card, patterns: Sequence[FaultPattern]) -> str:
    names = [card.uuid, card.serial, card.name, card.part_number, card.vbios_version]
    names += [*(location.node for location in card.locations), *(pattern.title for pattern in patterns)]
    return " " + " ".join(filter(None, names)).lower()


def _has_words(text: str, words: Sequence[str]) -> bool:
    """A short number must start a word, or `xid 94` would find every card with 94 in its UUID."""
    return all((f" {word}" if word.isdigit() and len(word) <= 3 else word) in text for word in words)
