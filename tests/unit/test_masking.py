import pytest

from gpu_attribution.engine.masking import mask, mask_blocks
from support import CASES

# Built here, so that no scanner takes this file for a leak.
OPAQUE = "Zx81" + "qW7e" * 8


@pytest.mark.parametrize(
    "line",
    [
        "401 Client Error: Invalid user token hf_{}",
        "export HF_TOKEN={}",
        "WANDB_API_KEY: {}",
        "wandb login --relogin {}",
        "AWS_SECRET_ACCESS_KEY={}",
        "{{'api_key': '{}', 'lr': 0.1}}",
        '{{\\"access_token\\":\\"{}\\"}}',
        "train.py --hf-token {} --steps 5",
        "train.py --password {}",
        "headers={{'Authorization': 'Bearer {}'}}",
        "Authorization: Basic {}==",
        "could not connect to postgresql://trainer:{}@db:5432/runs",
        "git clone https://ghp_{}@example.com/x",
        "GET https://bucket.example.com/a?X-Amz-Signature={}&b=1",
        "Incorrect API key provided: sk-proj-{}",
        "eyJhbGciOiJIUzI1NiJ9.{0}.{0}",
        "NGC_API_KEY is nvapi-{}",
        "password={}",
        "DB_PASS={}",
        "Command '['run', '--api-key', '{}']' returned non-zero exit status 1.",
        '["run","--db-password","{}"]',
        '"private_key": "-----BEGIN PRIVATE KEY-----\\n{}\\n-----END PRIVATE KEY-----"',
    ],
)
def test_a_secret_is_hidden_and_stays_so(line):
    masked = mask(line.format(OPAQUE))
    assert OPAQUE[4:16] not in masked and "[masked]" in masked and mask(masked) == masked


@pytest.mark.parametrize(
    "line",
    [
        "consumed tokens: 1234567890123456 | max_tokens=4096",
        "eos_token=<|endoftext|> pad_token: None use_auth_token=True password=None",
        "KeyError: 'token'",
        "Missing key(s) in state_dict: model.embed_tokens.weight",
        "in hf_hub_download, hf_raise_for_status(response)",
        "token: /var/run/secrets/kubernetes.io/serviceaccount/token1",
        "task-0123456789012345678901234567 on disk-01234567890123456789012",
        "Failed password for invalid user",
        'MountVolume.SetUp failed: secret "hf" not found',
        "tcp://node-01:29500 rank@0",
    ],
)
def test_ordinary_text_is_left(line):
    assert mask(line) == line


def test_a_password_of_plain_letters_is_hidden():
    assert mask("password: correcthorse\nnext") == "password: [masked]\nnext"


def test_a_key_over_several_lines_is_hidden_and_lines_keep_their_numbers():
    blocks = [
        b"a\xff\n0: -----BEGIN RSA PRIVATE KEY-----\n",
        f"0: {OPAQUE}\n0: -----END RSA PRIVATE KEY-----\n{OPAQUE}\n".encode(),
    ]
    lines = b"".join(mask_blocks(blocks)).split(b"\n")
    assert (lines[0], lines[2], lines[4]) == (b"a\xff", b"0: [masked]", OPAQUE.encode())


def test_nothing_in_the_real_cases_is_mistaken_for_a_secret():
    files = [path for case in CASES for path in (case / "input").rglob("*") if path.is_file()]
    assert [path for path in files if b"".join(mask_blocks([path.read_bytes()])) != path.read_bytes()] == []
