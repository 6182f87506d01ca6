import json
import pprint
import shlex

import pytest
import yaml
from hypothesis import given, strategies

from gpuwatch.collect.redaction import REDACTED, redact_command, redact_log

SECRET = "s3cr3tV4lue"
# Put together here, so that no scanner takes this file for a leak.
SHAPES = [
    "hf_" + "aB3" * 12,
    "sk-proj-" + "aB3" * 12,
    "ghp_" + "aB3" * 12,
    "AKIA" + "AB23" * 4,
    "xoxb-" + "123-" * 6,
    "glpat-" + "aB3" * 7,
    ".".join(["eyJ" + "aB3" * 5] * 3),
]
SECRET_IN = [
    "train --token §",
    "train --hf-token=§ --lr 3",
    "train --hf_token § --lr 3",
    "train --password § data",
    "train -password §",
    "train --dbPassword=§",
    "vllm serve --api-key § --port 8000",
    "train --wandb_key §",
    "train --aws-secret-access-key §",
    "train ++wandb.api_key=§ lr=3",
    "jupyter lab --ServerApp.token=§",
    "env HF_TOKEN=§ PGPASSWORD=§ MY_KEY=§ train",
    "docker run -e WANDB_API_KEY=§ --env=HF_TOKEN=§ image",
    "srun --export=ALL,HF_TOKEN=§ train",
    "train --db postgresql://user1:§@db:5432/runs",
    "train --cache redis://:§@cache",
    "pip install git+https://§§@example.org/a.git",
    "wget 'https://example.org/a?x=1&access_token=§&y=2'",
    "wget 'https://example.org/a?X-Amz-Signature=§'",
    "agent --slack-webhook §",
    "notify https://hooks.slack.com/services/§",
    "curl -H 'Authorization: Bearer §' example.org",
    "curl -H 'X-Api-Key: §' example.org",
    "curl -s -u user1:§ example.org",
    """train --options '{"lr": 3, "api_key": "§"}'""",
    """python -c 'login(token="§"); os.environ["HF_TOKEN"] = "§"'""",
    "wandb login --relogin §",
    "sshpass -p § ssh -p 22 host",
    "mysql -u user1 -p§ runs",
    "docker login -u user1 -p § registry",
    "train --proxy user1:§@proxy:3128 --authkey=§ --jwt §",
    "notify https://api.telegram.org/bot§/sendMessage",
    "serve --api-key § §§ §§ --port 8000",
    "train --mistral-key §§ --token_hf=§§ HF_TOKEN_READ=§§",
    "train --opts WANDB.API_KEY §§ SOLVER.LR 1",
    "aws configure set aws_secret_access_key §§",
]
ORDINARY = [
    "serve --max-tokens 512 --max_new_tokens=64 --max-num-batched-tokens 8192 --tokens-per-batch 4096",
    "train --tokenizer x --tokenizer_path=/a/b --tokenizer-name gpt2 --eos-token '</s>' --pad_token=[PAD]",
    "train --max-token 32768 --placeholder_token cat --token-dropout 0.1 --token 5",
    "train --use-auth-token --lr 3 --use_auth_token True",
    "train --password-file /run/password --token-file t --secret-name db --api-key-env NAME",
    "train --label-key label --cache_key v2 --keys a --json-keys text --monkey x --bypass all --author user1",
    "crawl --num_cookies 3 --max-secrets 4",
    "ffmpeg -pass 2 -i in.mp4",
    "darknet detector train cfg/coco.data -gpus 6,7",
    "train --device cuda:1 --init-method tcp://10.0.0.1:29500 --repo ssh://git@example.org/a.git",
    "train --model https://example.org:8080/a@v1 --run sk-learn-baseline-with-long-name --task-id 7",
    "train --commit 0123456789abcdef0123456789abcdef01234567",
    "env PWD=/home/user1 CUDA_VISIBLE_DEVICES=0,1 TOKENIZERS_PARALLELISM=false mkdir -p out",
    "train --sig 0.5 --target_token 20B --unique_token sks --drop_token 1e-3 --total-tokens 10000000000000000",
    "train --image-key observation/exteriorimageleft1.png --key_metric val_accuracy_top1_of_epoch_10",
    "run docker://ubuntu:22.04@sha256:abcdef ubuntu:22.04@sha256:abcdef user1@host:/data",
    "generate --prompt 'the secret of the token ring'",
]


@pytest.mark.parametrize("line", SECRET_IN)
def test_only_the_secret_is_redacted_from_arguments_scripts_and_titles(line):
    leaky, clean = line.replace("§", SECRET), line.replace("§§", "§").replace("§", REDACTED)
    assert redact_command(shlex.split(leaky)) == tuple(shlex.split(clean))
    assert redact_command(["bash", "-c", f"{leaky}; echo done"]) == ("bash", "-c", f"{clean}; echo done")
    assert redact_command([leaky]) == (clean,)


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_arguments_are_left_alone(line):
    for command in (shlex.split(line), ["bash", "-c", line]):
        assert redact_command(command) == tuple(command)


@pytest.mark.parametrize("key", SHAPES, ids=lambda key: key[:4])
def test_known_keys_are_redacted_wherever_they_stand(key):
    assert redact_command(["run", key, f"--x={key}"]) == ("run", REDACTED, f"--x={REDACTED}")


@pytest.mark.parametrize("password", ["two words", "a&b;c", "-dash3d!", "1234", "p@ss/w:rd", "it's"])
def test_a_password_is_redacted_whole_whatever_is_in_it(password):
    assert redact_command(["a", "--password", password, "b"]) == ("a", "--password", REDACTED, "b")
    assert redact_command(["a", f"--password={password}"]) == ("a", f"--password={REDACTED}")
    assert redact_command(["sh", "-c", f'PASSWORD="{password}" a']) == ("sh", "-c", f'PASSWORD="{REDACTED}" a')


@pytest.mark.parametrize("password", ["p@ss", "a/b+c=", "a:b"])
def test_a_urls_password_is_redacted_whole(password):
    assert redact_command([f"s3://user1:{password}@host/key"]) == (f"s3://user1:{REDACTED}@host/key",)


PIECES = ["--token", "=", ":", " ", '"', "'", "\\", "x", "curl", "-u", "mysql", "-p", "://", "@", "Bearer", "wandb"]


@given(strategies.lists(strategies.lists(strategies.sampled_from(PIECES)).map("".join)))
def test_the_number_of_arguments_never_changes(command):
    assert len(redact_command(command)) == len(command)


# Each § is a made-up secret or a part of one, and each ¶ is text that must stay.
LEAKS = [
    '{"api_keys": ["§"], "¶": 1}',
    '{"credentials": {"prod": {"id": "§", "more": ["§]", "§"]}}, "¶": 1}',
    '{"password": "§\\"§ §", "¶": 1}',
    '{"body": "{\\"secrets\\": [\\"§\\", \\"§\\"], \\"¶\\": 1}"}',
    '[{"name": "HF_TOKEN", "value": "§"}, {"name": "¶"}]',
    '{"access_tokens": ["§", "§"], "max_tokens": "¶"}',
    "Namespace(api_keys=('§', '§'), auth=('§', '§'), ¶=1)",
    "Settings(password=SecretStr('§ §'), token=b'§', ¶=1)",
    "HTTPBasicAuth('§', '§') ¶",
    "[(b'authorization', b'Custom § §'), (b'host', b'¶')]",
    "Command '['train', '--password', '§ §', '--lr', '¶']' failed",
    "<RequestsCookieJar[<Cookie session=§ for example.org/>, <Cookie b=§ for example.org/>]> ¶",
    "send: b'GET /¶ HTTP/1.1\\r\\ncookie: a=§; b=§\\r\\n'",
    "Authorization: ApiKey §\n¶",
    "Proxy-Authorization: Unheard-Of § §\n¶",
    'Authorization: Digest username="§", response="§"\n¶',
    "Authorization: AWS4-HMAC-SHA256 Credential=§/s3, SignedHeaders=host;§, Signature=§\n¶",
    "Cookie: a=§; session=§\n¶",
    'Set-Cookie: id="§"; other=§; Path=/\n¶',
    "curl -H 'Cookie: a=§; session=§' -u 'me:§ §' -b 'c=§; d=§' ¶",
    'curl -H "Authorization: Digest a=\\"§\\", b=\\"§\\"" ¶',
    "wget --header='Authorization: Key §' ¶",
    "serve --api-keys § § --port ¶",
    "serve --api-keys=§ § --authorization Custom § --port ¶",
    "X-Auth-Token: § §\nCookie: a=§ -x | b=§\n¶",
    "sshpass -p '§ §' ssh ¶",
    "train api_keys.mistral=§ api_keys[0]=§ ¶",
    "PASSWORD='§'\\''§ §' ¶",
    "password=§&§;§(§)§'§ ¶",
    "password: § § §\nlr: ¶",
    "password        = § §\nlr = ¶",
    'api_key: str = "§"\n¶',
    "api_keys:\n- §\n- §\nlr: ¶",
    "db:\n  secrets:  # all of them\n    one: §\n\n    two:\n      - §\n  lr: ¶",
    "private_key: |\r\n  §\r\n  §\r\nlr: ¶",
    "env:\n- name: API_KEY\n  value: §\n- name: ¶",
    '[rank0]: 10:00:01   "api_keys": [\n[rank0]: 10:00:02     "§"\n[rank0]: 10:00:02   ],\n[rank0]: 10:00:02   ¶',
    "[rank0]: passwords:\n[rank0]:   - §\n[rank0]: ¶",
    "  wandb_api_key ........ §\n  lr ........ ¶",
    "<password>§ §</password><lr>¶</lr>",
    "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,§\n§\n-----END RSA PRIVATE KEY-----\n¶",
    '{"api_keys": ["§", "§\nRuntimeError: ¶',
]


@pytest.mark.parametrize("template", LEAKS)
def test_no_part_of_a_secret_is_left(template):
    text = template.replace("§", "hush").replace("¶", "plain")
    log, script = redact_log(text), redact_command(["sh", "-c", text])[2]
    assert "hush" not in log + script
    assert log.count("plain") == template.count("¶")
    assert log.count("\n") == text.count("\n")
    if template.startswith(("curl", "wget", "serve", "sshpass", "train")):
        arguments = " ".join(redact_command(shlex.split(text)))
        assert "hush" not in arguments and "plain" in arguments


@pytest.mark.parametrize(
    "header", ["-H Authorization:Bearer", "-HAuthorization: Key", "--header=Authorization: ApiKey"]
)
def test_a_header_without_quotes_is_redacted_to_its_end(header):
    redacted = redact_command(f"curl {header} hush https://example.org --output plain".split())
    assert "hush" not in redacted and redacted[-3:] == ("https://example.org", "--output", "plain")


@pytest.mark.parametrize(
    "line", ["run --secrets § § -- python train.py", "curl --cookie § https://example.org/a", "serve --secrets § §"]
)
def test_a_list_of_secrets_ends_where_the_operands_begin(line):
    assert " ".join(redact_command(line.replace("§", "hush").split())) == line.replace("§", REDACTED)


def test_a_secret_in_colours_is_redacted():
    assert redact_log("\x1b[32m'api_key'\x1b[0m: \x1b[32m'hush'\x1b[0m") == f"'api_key': '{REDACTED}'"


@pytest.mark.parametrize(
    "text",
    [
        '{"max_tokens": 512, "stop_tokens": ["</s>"], "keys": ["a", "b"], "token": null, "auth": false}',
        "Namespace(max_tokens=512, token=None, tokenizer='gpt2', columns=['token', 'label'])",
        "Error in forward pass: CUDA out of memory. Backward Pass: failed with bwd_pass=fused",
        "tokens:\n  - the\n  - cat\nkeys: [image, label]",
        '  File "/lib/auth/credentials.py", line 3, in get_password\n    return get_password(user)\nKeyError: 3',
        "RuntimeError: Missing key(s) in state_dict: 'a.weight'. CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_ordinary_logs_are_left_alone(text):
    assert redact_log(text) == text


_parts = strategies.lists(strategies.sampled_from([*" \"'\\[]{}(),:;&|#=-\n", "hush"]), max_size=5)
_secrets = _parts.map(lambda parts: "".join(["hush", *parts, "hush"]))
_nested = strategies.recursive(
    _secrets, lambda inner: strategies.lists(inner, max_size=3) | strategies.dictionaries(_secrets, inner, max_size=3)
)


@given(strategies.sampled_from(["api_keys", "password", "Cookie", "Authorization", "credentials"]), _nested)
def test_any_value_under_a_secret_key_is_redacted_in_every_notation(key, value):
    settings = {"model": {key: value, "size": "plain"}}
    compact = json.dumps(settings)
    texts = [compact, json.dumps(compact), json.dumps(settings, indent=2), repr(settings), yaml.safe_dump(settings)]
    for text in [*texts, pprint.pformat(settings, width=30)]:
        assert "hush" not in redact_log(text), text
    assert "plain" in redact_log(compact)
