import shlex

import pytest
from hypothesis import given, strategies

from gpuwatch.collect.redaction import REDACTED, redact_command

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
