"""Tells from the name of a flag, variable, key or header how likely its value is to be a secret."""

# ruff: noqa: SIM905 - these word lists read better as text

import functools
import re
from typing import Literal

# `doubtful` spares a small number or a switch, and `possible` spares all that does not look randomly generated.
Secrecy = Literal["certain", "doubtful", "possible"]

_ALWAYS_SECRET = tuple(
    "password passwd passphrase passcode secret apikey accesskey secretkey privatekey authkey".split()
)
_SECRET_ENDINGS = ("authorization", "cookie", "cookiejar", "credential", "cred", "webhook", "bearer", "jwt")
# These also name ordinary things, as in `--pass 2` and `--auth none`.
_DOUBTFUL_WORDS = {"pass", "pw", "pwd", "auth", "pat", "sig", "signature", "sessionid"}
_HINTS = ("key", "token", "login", "ngrok")
# A name that ends in one of these says where a secret is, or how long.
_ABOUT_A_SECRET = set("file files path dir name id env var stdin length len size type mode manager".split())
# After one of these words, `token` means a language model's token, as in `--eos-token` or `--max-token`.
_MODEL_TOKENS = set(
    "eos bos eot eod pad padding unk sep cls mask start end stop special placeholder initializer instance class image"
    " video audio blank max min num n per first last next new single multi add append prepend think patch by"
    " unique trigger modifier prefix suffix batch chunk total target".split()
)
# After one of these words, `pass` is a step of training, as in `forward pass: CUDA out of memory`.
MODEL_PASSES = tuple("forward backward fwd bwd warmup eval evaluation validation training inference".split())
# `--label-key` and `--cache-key` are ordinary, so a key is a secret only beside one of these, or alone.
_SECRET_KEYS = set(
    "api access private auth account license licence encryption signing master admin client app service session"
    " subscription storage sas ssh wandb openai anthropic hf aws azure ngc comet".split()
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PLURAL_ENDING = re.compile(r"(?<=[a-z]{2}[^s])s$")


@functools.lru_cache(maxsize=512)
def secrecy_of(name: str) -> Secrecy | None:
    """None for an ordinary name."""
    words = [word.lower() for word in _WORD.findall(name)] or [""]
    *others, last = [_PLURAL_ENDING.sub("", word) for word in words]
    before, is_plural = words[-2] if others else "", last != words[-1]
    if last in _ABOUT_A_SECRET or others[:1] == ["no"] or name in ("PWD", "OLDPWD"):
        return None
    if (is_plural and before in ("num", "max", "min", "n")) or (last == "pass" and before in MODEL_PASSES):
        return "possible"
    if any(word.endswith(_ALWAYS_SECRET) for word in (*others, last)) or last.endswith(_SECRET_ENDINGS):
        return "certain"
    if last == "key" and (before in _SECRET_KEYS or (name.isupper() and not is_plural)):
        return "certain"
    if last.endswith("token") and _is_access_token(before, last, is_plural):
        return "doubtful"
    if not is_plural and (last in _DOUBTFUL_WORDS or (last, before) in (("key", ""), ("url", "webhook"))):
        return "doubtful"
    if "." in name and secrecy_of(name.rpartition(".")[0]) == "certain":  # such as api_keys.mistral
        return "doubtful"
    return "possible" if any(word.endswith(_HINTS) for word in (*others, last)) else None


def _is_access_token(before: str, last: str, is_plural: bool) -> bool:
    """Several tokens are nearly always a language model's, and one is nearly always a secret."""
    qualifiers = {before, last.removesuffix("token")}
    if is_plural:
        return not qualifiers.isdisjoint({*_SECRET_KEYS, "refresh", "bearer", "github", "slack"})
    return qualifiers.isdisjoint(_MODEL_TOKENS)
