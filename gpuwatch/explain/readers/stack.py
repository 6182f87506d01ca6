"""Reads which cards and which versions the text speaks of."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from gpuwatch.explain.page import Page, Quote
from gpuwatch.explain.readers.signs import Sign, Signs
from gpuwatch.explain.readers.table import Table
from gpuwatch.knowledge.cards import Card, cards_in, find_card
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


class Stated(NamedTuple, Generic[T]):
    value: T
    quote: Quote | None  # None if `gpuwatch run` saw it


class Stack(Struct, frozen=True, kw_only=True):
    cards: list[Stated[Card]]
    capabilities: list[Stated[Version]]
    driver: Stated[str] | None
    driver_cuda: Stated[Version] | None  # the newest CUDA that the driver runs
    runtime: Stated[Version] | None  # the CUDA that the program was built with
    toolkit: Stated[Version] | None  # the CUDA that is installed, which a wheel may not use
    cudnn: Stated[Version] | None
    nccl: Stated[Version] | None
    torch: Stated[Version] | None


def read_stack(page: Page, signs: Signs, tables: list[Table]) -> Stack:
    cards = _distinct([*_cards_of(tables), *_cards_in_prose(page)])
    stated: list[Stated[Version]] = [
        Stated(divmod(sign.number("arch") or 0, 10), sign.quote)
        for sign in signs.reading("arch", "capability", "card_not_in_build", "compiles_at_start")
    ]
    driver = next((Stated(str(sign.figures["driver"]), sign.quote) for sign in signs.reading("driver")), None)
    for table in tables:
        if not driver and table.snapshot.driver_version:
            driver = Stated(table.snapshot.driver_version, None)
    driver_cuda = _cuda(signs, "driver_cuda", "driver_code")
    if not driver_cuda and driver and cuda_of_driver(driver.value):
        driver_cuda = Stated(cuda_of_driver(driver.value), driver.quote)
    # "CUDA Version" in nvidia-smi's banner is the driver's, and says nothing of what is installed.
    banners = {sign.quote.line for sign in signs.reading("driver_cuda")}
    banners |= {sign.quote.line for sign in signs if "mentioned" in sign.figures and _in_banner(page, sign)}
    toolkit = _cuda(signs, "toolkit") or _cuda(Signs(s for s in signs if s.quote.line not in banners), "mentioned")
    return Stack(
        cards=cards,
        capabilities=_distinct(stated or [Stated(card.capability, quote) for card, quote in cards]),
        driver=driver,
        driver_cuda=driver_cuda,
        runtime=_cuda(signs, "runtime", "runtime_tag", "runtime_code") or _cuda_of_framework(signs, toolkit),
        toolkit=toolkit,
        cudnn=_version(signs.reading("cudnn")),
        nccl=_version(signs.named("nccl_version")),
        torch=_version(signs.named("torch_version")),
    )


def _in_banner(page: Page, sign: Sign) -> bool:
    return "driver version" in page.lower[max(0, sign.quote.position - _BANNER_GAP_CHARS) : sign.quote.position]


def _distinct(items: list[Stated[T]]) -> list[Stated[T]]:
    first: dict[T, Stated[T]] = {}
    for item in items:
        first.setdefault(item.value, item)
    return list(first.values())


def _cards_of(tables: list[Table]) -> Iterator[Stated[Card]]:
    names = {gpu.name: table.name_rows.get(gpu.index) for table in tables for gpu in table.snapshot.gpus}
    for name, quote in islice(names.items(), _MAX_CARD_MENTIONS):
        if name and (card := find_card(name)):
            yield Stated(card, quote)


def _cards_in_prose(page: Page) -> Iterator[Stated[Card]]:
    for match in islice(_MAY_NAME_A_CARD.finditer(page.text), _MAX_CARD_MENTIONS):
        words = page.text[match.start() : match.start() + _CARD_NAME_LENGTH]
        if match["series"]:  # people leave out the brand, as in 2080Ti
            words = f"{'GTX' if match['series'] == '10' else 'RTX'} {words[:4]} Ti"
        if "..." not in words:  # a name that a table cut short is read from the table
            yield from (Stated(card, page.quote(*match.span())) for card in cards_in(words)[:1])


def _cuda(signs: Signs, *fields: str) -> Stated[Version] | None:
    for sign in signs:
        for field in sign.figures.keys() & fields:
            figure = sign.figures[field]
            if isinstance(figure, str):
                version = parse_version(figure)
            else:  # 121 in a wheel's name, or 12010 from CUDA's own API
                version = divmod(figure, 10) if field == "runtime_tag" else (figure // 1000, figure % 1000 // 10)
            if cuda_release(version):
                return Stated(version, sign.quote)
    return None


def _cuda_of_framework(signs: Signs, toolkit: Stated[Version] | None) -> Stated[Version] | None:
    """The CUDA of an old framework release's wheels, which is what keeps that release off newer cards."""
    for framework in ("tensorflow", "torch"):
        version = _version(signs.named(f"{framework}_version"))
        built = cuda_of_old_wheel(framework, version.value) if version else ()
        if version and built and not (toolkit and toolkit.value[:2] < built):
            return Stated(built, version.quote)
    return None


def _version(signs: list[Sign]) -> Stated[Version] | None:
    for sign in signs:
        if len(version := parse_version(str(next(iter(sign.figures.values()))))) > 1:
            return Stated(version, sign.quote)
    return None
