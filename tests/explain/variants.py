"""The ways in which text arrives changed. Each takes clean text and gives the bytes that would be pasted or saved."""

import json
import re
import textwrap


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def wrapped_at_words(width):
    return each_line(lambda line: "\n".join(textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)))


def wrapped_by_a_terminal(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def in_turn(*names):
    def variant(text):
        for name in names[:-1]:
            text = VARIANTS[name](text).decode()
        return VARIANTS[names[-1]](text)

    return variant


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "coloured lines": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "coloured numbers": each_line(lambda line: re.sub(r"\d+", "\x1b[38;5;208m\\g<0>\x1b[m", line)),
    "colours without their escape": each_line(lambda line: f"[31m{line}[0m"),
    "quoted": prefixed("> "),
    "quoted twice": prefixed("> > "),
    "quoted as html": prefixed("&gt; "),
    "fenced": lambda text: f"This is what I get:\n\n```console\n{text}```\n\nAny idea?\n".encode(),
    "indented": prefixed("    "),
    "torchrun ranks": prefixed("[rank3]: "),
    "mpi ranks": prefixed("[1,3]<stderr>:"),
    "srun ranks": prefixed(" 3: "),
    "hosts": prefixed("node01: "),
    "compose": prefixed("trainer-1  | "),
    "ray": prefixed("(RayTrainWorker pid=4411, ip=10.0.0.7) "),
    "iso times": prefixed("2026-01-05T10:00:00.123456789Z "),
    "logging times": prefixed("2026-01-05 10:00:00,123 "),
    "bracketed times": prefixed("[2026-01-05 10:00:00] "),
    "journal": prefixed("Jan 05 10:00:00 node01 python[4411]: "),
    "docker's json log": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "collapsed spaces": each_line(lambda line: " ".join(line.split())),
    "no-break spaces": each_line(lambda line: line.replace(" ", "\xa0")),
    "trailing spaces": each_line(lambda line: line + "   "),
    "double spacing": each_line(lambda line: line + "\n"),
    **{f"wrapped at words, {width}": wrapped_at_words(width) for width in (60, 72, 80, 100)},
    **{f"wrapped by a terminal, {width}": wrapped_by_a_terminal(width) for width in (60, 80, 100, 120)},
    "mailed": in_turn("collapsed spaces", "wrapped at words, 72", "quoted", "crlf"),
    "saved from powershell": in_turn("torchrun ranks", "coloured lines", "utf-16"),
    "ranks, then wrapped": in_turn("iso times", "torchrun ranks", "wrapped by a terminal, 80"),
}
