"""Ranks that cannot reach each other: names the peer and the port, and what an RDMA status means."""

import re
from collections.abc import Iterator

from gpuwatch.explain.catalog import messages
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.hits import Hit

# As NCCL, PyTorch and Gloo write it: `host<port>`, `(host, port)` and `[host]:port`.
_PEER = re.compile(
    r"(?:peer|[Cc]onnect(?:ing)? to|remote=) ?[(\[]?"
    r"(?P<host>[\w.:%-]{1,80}?)(?:<|, |\]:|:)(?P<port>\d{2,5})(?![\w.:]\w)"
)
_PORT = re.compile(r"(?:port: |(?:bind to|listen on) \S{1,60}:)(\d{2,5})")
_STATUS = re.compile(r"with (?:error |status=)(?:\w+\()?(\d+)")
_MESSAGE_CHARS = 400
# Values of ibv_wc_status. 5 only says that a request was flushed after another had failed.
_FLUSHED = "5"
_STATUSES = {
    "4": "a local protection error, as when PCIe ACS or an IOMMU blocks GPUDirect RDMA",
    "10": "a remote access error: the peer refused the memory that was addressed",
    "12": "the retry limit: the peer never answered, because a link or a switch dropped packets or the peer died",
    "13": "the retry limit for a receiver that is not ready",
}


def network_causes(facts: Facts) -> Iterator[Cause]:
    for name in ("rdma_completion", "peer_unreachable"):
        hits = [hit for hit in facts.hits.named(name) if _status(facts, hit) != _FLUSHED] or facts.hits.named(name)
        if hits and (peer := _PEER.search(_message(facts, hits[0]))):
            status = _status(facts, hits[0])
            failure = "An RDMA transfer with" if name == "rdma_completion" else "A connection to"
            yield Cause(
                kind="network_fault",
                weight=messages()[name].weight,
                summary=f"{failure} {peer['host']}, port {peer['port']}, failed.",
                quotes=[hits[0].quote],
                reasoning=[f"Status {status} is {_STATUSES[status]}."] if status in _STATUSES else [],
                fix=f"Start with {peer['host']}. {messages()[name].fix}",
            )
    if taken := facts.hits.first("port_taken"):
        nearby = facts.document.text[max(0, taken.quote.position - _MESSAGE_CHARS * 10) : taken.quote.position]
        if ports := _PORT.findall(_message(facts, taken))[:1] or _PORT.findall(nearby)[-1:]:
            yield Cause(
                kind="network_fault",
                severity=messages()["port_taken"].severity,
                summary=f"Another process on the node holds port {ports[0]}, on which the ranks were to meet.",
                quotes=[taken.quote],
                fix=f"{messages()['port_taken'].fix} `ss -ltnp 'sport = :{ports[0]}'` shows who holds it.",
            )


def _message(facts: Facts, hit: Hit) -> str:
    return facts.document.text[hit.quote.position : hit.quote.position + _MESSAGE_CHARS].replace("\n", " ")


def _status(facts: Facts, hit: Hit) -> str:
    match = _STATUS.search(_message(facts, hit)) if hit.name == "rdma_completion" else None
    return match[1] if match else ""
