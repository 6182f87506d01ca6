"""Reads which cards and which versions the text speaks of."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from gpuwatch.explain.document import Document, Quote
from gpuwatch.explain.readers.hits import Hit, Hits
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.knowledge.cards import CardModel, cards_in, find_card
from gpuwatch.knowledge.cuda import cuda_of_driver, cuda_release
from gpuwatch.knowledge.libraries import cuda_of_old_wheel
from gpuwatch.knowledge.versions import Version, parse_version

T = TypeVar("T")

_MAY_NAME_A_CARD = re.compile(
    r"(?i:geforce|tesla|quadro|titan|jetson|[gr]tx|\b(?P<series>[1-5]0)[5-9]0\s?ti\b)|\b(?:G?[ABHKLPTV]|GB)\d{1,3}\w{0,2}\b"
)
_MAX_CARD_MENTIONS = 200
_CARD_NAME_LENGTH = 48
_BANNER_GAP_CHARS = 30  # from "Driver Version" to "CUDA Version" in nvidia-smi's banner


class Quoted(NamedTuple, Generic[T]):
    value: T
    quote: Quote | None  # None if `gpuwatch run` saw it


class Stack(Struct, frozen=True, kw_only=True):
    cards: list[Quoted[CardModel]]
    capabilities: list[Quoted[Version]]
    driver: Quoted[str] | None
    driver_cuda: Quoted[Version] | None  # the newest CUDA that the driver runs
    runtime: Quoted[Version] | None  # the CUDA that the program was built with
    toolkit: Quoted[Version] | None  # the CUDA that is installed, which a wheel may not use
    cudnn: Quoted[Version] | None
    nccl: Quoted[Version] | None
    torch: Quoted[Version] | None


def read_stack(document: Document, hits: Hits, tables: list[PastedTable]) -> Stack:
    cards = _distinct([*_cards_of(tables), *_cards_in_prose(document)])
    stated: list[Quoted[Version]] = [
        Quoted(divmod(hit.number("arch"), 10), hit.quote)
        for hit in hits.reading("arch", "capability", "card_not_in_build", "compiles_at_start")
    ]
    driver = next((Quoted(str(hit.captures["driver"]), hit.quote) for hit in hits.reading("driver")), None)
    for table in tables:
        if not driver and table.snapshot.driver_version:
            driver = Quoted(table.snapshot.driver_version, None)
    driver_cuda = _cuda(hits, "driver_cuda", "driver_code")
    if not driver_cuda and driver and cuda_of_driver(driver.value):
        driver_cuda = Quoted(cuda_of_driver(driver.value), driver.quote)
    # "CUDA Version" in nvidia-smi's banner is the driver's, and says nothing of what is installed.
    banners = {hit.quote.line for hit in hits.reading("driver_cuda")}
    banners |= {hit.quote.line for hit in hits if "mentioned" in hit.captures and _in_banner(document, hit)}
    toolkit = _cuda(hits, "toolkit") or _cuda(Hits(s for s in hits if s.quote.line not in banners), "mentioned")
    return Stack(
        cards=cards,
        capabilities=_distinct(stated or [Quoted(card.capability, quote) for card, quote in cards]),
        driver=driver,
        driver_cuda=driver_cuda,
        runtime=_cuda(hits, "runtime", "runtime_tag", "runtime_code") or _cuda_of_framework(hits, toolkit),
        toolkit=toolkit,
        cudnn=_version(hits.reading("cudnn")),
        nccl=_version(hits.named("nccl_version")),
        torch=_version(hits.named("torch_version")),
    )


def _in_banner(document: Document, hit: Hit) -> bool:
    return "driver version" in document.lower[max(0, hit.quote.position - _BANNER_GAP_CHARS) : hit.quote.position]


def _distinct(items: list[Quoted[T]]) -> list[Quoted[T]]:
    first: dict[T, Quoted[T]] = {}
    for item in items:
        first.setdefault(item.value, item)
    return list(first.values())


def _cards_of(tables: list[PastedTable]) -> Iterator[Quoted[CardModel]]:
    names = {gpu.name: table.name_rows.get(gpu.index) for table in tables for gpu in table.snapshot.gpus}
    for name, quote in islice(names.items(), _MAX_CARD_MENTIONS):
        if name and (card := find_card(name)):
            yield Quoted(card, quote)


def _cards_in_prose(document: Document) -> Iterator[Quoted[CardModel]]:
    for match in islice(_MAY_NAME_A_CARD.finditer(document.text), _MAX_CARD_MENTIONS):
        words = document.text[match.start() : match.start() + _CARD_NAME_LENGTH]
        if match["series"]:  # people leave out the brand, as in 2080Ti
            words = f"{'GTX' if match['series'] == '10' else 'RTX'} {words[:4]} Ti"
        if "..." not in words:  # a name that a table cut short is read from the table
            yield from (Quoted(card, document.quote(*match.span())) for card in cards_in(words)[:1])


def _cuda(hits: Hits, *fields: str) -> Quoted[Version] | None:
    for hit in hits:
        for field in hit.captures.keys() & fields:
            captured = hit.captures[field]
            if isinstance(captured, str):
                version = parse_version(captured)
            else:  # 121 in a wheel's name, or 12010 from CUDA's own API
                version = divmod(captured, 10) if field == "runtime_tag" else (captured // 1000, captured % 1000 // 10)
            if cuda_release(version):
                return Quoted(version, hit.quote)
    return None


def _cuda_of_framework(hits: Hits, toolkit: Quoted[Version] | None) -> Quoted[Version] | None:
    """The CUDA of an old framework release's wheels, which is what keeps that release off newer cards."""
    for framework in ("tensorflow", "torch"):
        version = _version(hits.named(f"{framework}_version"))
        built = cuda_of_old_wheel(framework, version.value) if version else ()
        if version and built and not (toolkit and toolkit.value[:2] < built):
            return Quoted(built, version.quote)
    return None


def _version(hits: list[Hit]) -> Quoted[Version] | None:
    for hit in hits:
        if len(version := parse_version(str(next(iter(hit.captures.values()))))) > 1:
            return Quoted(version, hit.quote)
    return None
