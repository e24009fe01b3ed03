import json

import pytest

from gpu_attribution.engine.text.masking import mask, mask_blocks
from helpers.support import CASES, ruleset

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


# Each has SECRET where the secret stands. All else must be left as it is.
ANY_PASSWORD = """
password = SECRET
password    =    SECRET
Password: SECRET
db.password=SECRET
PGPASSWORD=SECRET psql -h db
+ export MYSQL_PWD=SECRET
++ DB_PWD='SECRET'
declare -x REGISTRY_PWD="SECRET"
+ export 'SMTP_PASS=SECRET'
Server=db;Uid=ana;Pwd=SECRET;Database=runs
OPENAI_KEY=SECRET
+ export ENCRYPTION_KEY=SECRET
sbatch --export=ALL,COMET_KEY=SECRET,STEPS=5 train.sh
os.environ["MY_SERVICE_KEY"] = "SECRET"
environ({'HOME': '/home/ana', 'NEPTUNE_KEY': 'SECRET', 'PWD': '/root'})
GITLAB_TOKEN=SECRET
aws_secret_access_key = SECRET
  wandb_api_key ................... SECRET
Namespace(lr=0.1, password=SECRET, steps=5)
Namespace(lr=0.1, client_secret='SECRET')
{"db": {"password": "SECRET", "port": 5432}}
{\\"passphrase\\": \\"SECRET\\"}
<password>SECRET</password>
:password => "SECRET"
"SECRET_KEY": "SECRET",
{"name": "DB_PASSWORD", "value": "SECRET"}
train.py --password SECRET --steps 5
train.py --db-password 'SECRET' --steps 5
wget --http-password=SECRET https://example.com/a
huggingface-cli login --api-token SECRET
machine api.wandb.ai login user password SECRET
machine example.com password SECRET login ana
default login ana password SECRET
+ echo 'machine example.com login ana password SECRET'
printf "machine example.com\\n  login ana\\n  password SECRET\\n" > .netrc
  password SECRET
\tpassword\tSECRET
curl -u ana:SECRET https://example.com/a
+ curl -fsSL -H 'Accept: a; q=1' -u 'ana:SECRET' https://example.com/a
curl -su ana:SECRET https://example.com/a
curl -uana:SECRET https://example.com/a
/usr/bin/curl https://example.com/a --user ana@example.com:SECRET
curl --proxy-user=ana:SECRET https://example.com/a
Command '['curl', '-f', '-u', 'ana:SECRET', 'https://example.com/a']' returned non-zero exit status 22.
docker login -u ana -p SECRET registry.example.com
+ docker login nvcr.io -u '$oauthtoken' -p 'SECRET'
podman login -p=SECRET registry.example.com
helm registry login registry.example.com -u ana -pSECRET
["docker", "login", "-u", "ana", "-p", "SECRET"]
echo SECRET | docker login -u ana --password-stdin
docker login -u ana --password-stdin <<< "SECRET"
skopeo copy --src-creds SECRET docker://a docker://b
sshpass -p SECRET ssh -p 2222 gpu-1
mysql -u ana -pSECRET runs
redis-cli -h db -a SECRET ping
requests.get(url, auth=('ana', 'SECRET'))
pip install --index-url https://ana:SECRET@example.com/simple apex
redis://:SECRET@db:6379/0
curl --user 'ana':'SECRET' https://example.com/a
curl --user ana:"SECRET" https://example.com/a
docker --config /work/docker login -p SECRET
mc alias set store https://example.com ana SECRET
SECRET_KEY_BASE=SECRET
TOKEN=SECRET
""".strip("\n").splitlines()
ANY_TOKEN = """
wandb login SECRET
+ wandb login --relogin --host https://wandb.example.com SECRET
python -m wandb login --host=https://wandb.example.com 'SECRET'
Command '['wandb', 'login', 'SECRET']' returned non-zero exit status 1.
["/opt/venv/bin/wandb","login","--relogin","SECRET"]
args=('wandb', 'login', 'SECRET')
wandb.login(key="SECRET")
[u'wandb', u'login', u'SECRET']
command: [wandb, login, SECRET]
DATA_KEY=SECRET
comet_key=SECRET
db_password SECRET
pass = SECRET
The password is SECRET
huggingface-cli login --token SECRET --add-to-git-credential
hf auth login --token=SECRET
aws configure set aws_secret_access_key SECRET
fatal: unable to access 'https://SECRET@example.com/team/model.git/': The requested URL returned error: 403
pip install git+https://SECRET@example.com/team/model.git@main
curl -u SECRET: https://example.com/a
GET /v1/runs?api_key=SECRET&limit=5
comet_key: SECRET
-H "X-Api-Key: SECRET" -H "PRIVATE-TOKEN: SECRET"
Authorization: SECRET
{"auths": {"nvcr.io": {"auth": "SECRET"}}}
cookies={'sid': 'SECRET', 'csrf': 'SECRET'}
SESSION_COOKIE=SECRET
.example.com\tTRUE\t/\tTRUE\t1893456000\tsid\tSECRET
""".strip("\n").splitlines()
OVER_SEVERAL_LINES = [
    "machine example.com\n  login ana\n  password SECRET\nmachine other.example.com",
    "args = ['train.py',\n        '--password',\n        'SECRET']",
    "- name: DB_PASSWORD\n  value: SECRET",
    "password: >-\n  SECRET",
    "curl \\\n  -u ana:SECRET \\\n  https://example.com/a",
    "train.py --password \\\n  SECRET",
    "+ echo SECRET\n+ docker login -u ana --password-stdin",
    "+ docker login -u ana --password-stdin\n+ echo SECRET",
]
PASSWORDS = ["hunter2", "correcthorse", "Tr0ub4dor!#3", OPAQUE]
TOKENS = [OPAQUE, "0a1b2c3d4e" * 4, "0a1b2c3d-1111-2222-3333-444455556666"]


def assert_hidden(template, secret):
    for label in ("", "3: ", "[rank3]: "):
        lines = [f"{label}{line}\n" for line in template.split("\n")]
        expected = "".join(lines).replace("SECRET", "[masked]").replace("[masked]_KEY", "SECRET_KEY")
        lines = [line.replace("SECRET", secret).replace(f"{secret}_KEY", "SECRET_KEY").encode() for line in lines]
        assert mask(b"".join(lines).decode()) == mask(expected) == expected
        for blocks in (lines, [b"".join(lines)]):
            assert b"".join(mask_blocks([b"a\nb\nc\n", *blocks, b"d\ne\nf"])).decode() == f"a\nb\nc\n{expected}d\ne\nf"


@pytest.mark.parametrize("template", ANY_PASSWORD + OVER_SEVERAL_LINES)
def test_a_password_of_any_form_is_hidden_and_nothing_else(template):
    for secret in PASSWORDS + TOKENS:
        assert_hidden(template, secret)


@pytest.mark.parametrize("template", ANY_TOKEN)
def test_a_token_is_hidden_and_nothing_else(template):
    for secret in TOKENS:
        assert_hidden(template, secret)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Cookie: sid=abc; theme=dark", "Cookie: [masked]"),
        ('> cookie: sid="abc"; b=c', "> cookie: [masked]"),
        ("Set-Cookie: sid=abc; Expires=Wed, 04 Mar 2026 12:00:00 GMT; HttpOnly", "Set-Cookie: [masked]"),
        ("curl -H 'Cookie: a=b; c=d' https://example.com", "curl -H 'Cookie: [masked]' https://example.com"),
        ("curl -b 'a=b; c=d' --cookie e=f https://a", "curl -b '[masked]' --cookie [masked] https://a"),
        ("{'Set-Cookie': 'sid=abc; Path=/', 'Server': 'a'}", "{'Set-Cookie': '[masked]', 'Server': 'a'}"),
        ('set-cookie: ["a=b; Path=/", "c=d"]', 'set-cookie: ["[masked]", "[masked]"]'),
        ("https://s3cr3tP4ss@example.com/a", "https://[masked]@example.com/a"),
        ("[('Cookie', 'sid=abc')]", "[('Cookie', '[masked]')]"),
        ("[<Cookie sid=abc for example.com/>]", "[<Cookie [masked] for example.com/>]"),
        ("password = 'two words, \\' and more' # a", "password = '[masked]' # a"),
        ("+ DB_PWD='it'\\''s mine' run", "+ DB_PWD='[masked]' run"),
        ("+ export 'DB_PWD=two words'", "+ export 'DB_PWD=[masked]'"),
        ("password='cut short at the line's", "password='[masked]'s"),
        ("password=a;b,c&d x", "password=[masked] x"),
        (f"AWS_SESSION_TOKEN={OPAQUE * 40} x", "AWS_SESSION_TOKEN=[masked] x"),
        (f"AWS_SECRET_ACCESS_KEY=/{OPAQUE}/abc", "AWS_SECRET_ACCESS_KEY=[masked]"),
        (f"s3://ana:a/{OPAQUE}@bucket/a", "s3://ana:[masked]@bucket/a"),
        ("https://ana:p@ss@example.com/a", "https://ana:[masked]@example.com/a"),
        (f"https://{OPAQUE}:x-oauth-basic@example.com", "https://[masked]:[masked]@example.com"),
        ("7|sbatch --export=DB_PWD=hunter2|FAILED|1:0", "7|sbatch --export=DB_PWD=[masked]|FAILED|1:0"),
    ],
)
def test_all_of_a_value_is_hidden_and_no_more(line, expected):
    assert mask(line) == mask(expected) == expected


@pytest.mark.parametrize(
    "token",
    [
        "AKIA" + "ZX81QW7E" * 2,
        "sk_live_" + OPAQUE[:24],
        "npm_" + OPAQUE,
        f"SG.{OPAQUE[:22]}.{(OPAQUE * 2)[:43]}",
        (OPAQUE * 3)[:86] + "==",
        f"https://hooks.slack.com/services/T0001/B0001/{OPAQUE[:24]}",
    ],
    ids=["AWS", "Stripe", "npm", "SendGrid", "Azure", "Slack"],
)
def test_a_vendors_token_is_known_by_its_form_alone(token):
    assert mask(f"rejected {token} again") == "rejected [masked] again"
    assert b"".join(mask_blocks([f"a\nb\nrejected {token}".encode()])) == b"a\nb\nrejected [masked]"


HARMLESS = """
KeyError: 'labels'
PWD=/root OLDPWD=/home/ana SLURM_SUBMIT_PWD=/work/run1
sort_key=name SORT_KEY=name primary_key=id cache_key=0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e
NCCL_IB_PKEY=0x7fff rkey=0x1a2b3c4d5e6f7a8b EOS_TOKEN=</s> key=model.layers.12.mlp.weight
SSH_KEY=/home/ana/.ssh/id_rsa TLS_KEY=server.key HF_TOKEN=$HF_TOKEN API_KEY=${API_KEY} USE_TOKEN=1 WANDB_API_KEY=
Set OPENAI_API_KEY: it is missing
NVRM: GPU at PCI:0000:3b:00: GPU-0a0b0c0d-1111-2222-3333-444455556666
/cache/models--llama/snapshots/0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e/config.json
docker://ubuntu:22.04@sha256:0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e
ssh://git@example.com/team/model.git https://ana@example.com/a http://db:8080/a@b
abfss://checkpoints2026march@account.example.com/a
frame #3: _ZN4c10d16ProcessGroupNCCL15ncclCommWatchdogEv + 0x10c
    password = os.environ["DB_PASSWORD"]
    connect(user=user, password=password, token=args.token, api_key=self.api_key)
    secret = input("Password: ") or ""
def login(password: str, token: Optional[str] = None):
{"password": null, "secret": {"name": "hf"}, "key": ["a"], "token": ""}
FATAL: password authentication failed for user "ana"
sudo: a password is required
Permission denied (publickey,password).
error: password expired
Access denied for user 'ana'@'gpu-1' (using password: YES)
cat: /etc/passwd: No such file or directory
failed to get secret: connection refused
Error: couldn't find key HF_TOKEN in Secret ml/hf
SyntaxError: Unexpected token: indent
forward_pass=12.5ms backward_pass: 0.123s NUM_PASS=3 time_per_token=0.0123456789012
wandb: ERROR api_key not configured (no-tty). call wandb.login(key=[your_api_key])
wandb: Currently logged in as: ana. Use `wandb login --relogin` to force relogin
wandb login successful
S3_KEY=runs/7/model.pt LABEL_KEY=label2 state_key=layer_12.weight run_key=12 pass: 3 of 5 pass=12.5ms
the password is incorrect for https://ana2024@example.com/a and https://${TOKEN}@example.com/a
python -m deepspeed.launcher.launch --world_info=eyJsb2NhbGhvc3QiOiBbMCwgMV19
docker run -u 1000:1000 -p 8080:80 image
curl https://example.com/a && docker run -u 1000:1000 image
docker login registry.example.com && mkdir -p /work/run1
login-01 srun -p batch python -u train.py
mysql -u ana -p runs
train.py --use-auth-token --steps 5 --password-file /run/secrets/db
TCP: Possible SYN flooding on port 29500. Sending cookies.
LustreError: lock cookie: 0x1a2b3c4d5e6f7a8b
store->get('0') got error: wait timeout after 600000ms, keys: /default_pg/0//cuda//0
key: torch.rendezvous.0a1b2c3d4e0a1b2c3d4e0a1b2c3d4e
""".strip("\n").splitlines()


@pytest.mark.parametrize("line", HARMLESS)
def test_evidence_that_only_looks_like_a_secret_is_left(line):
    assert mask(line) == line


def test_masked_json_is_still_json():
    environment = {
        "A_KEY": 'x"y\\',
        "cmd": 'curl -u "a:b c" -H "Cookie: a=b" --password "x y"',
        "B_PWD": "a\nb",
        "n": 1,
    }
    assert json.loads(mask(json.dumps(environment))) == {
        "A_KEY": "[masked]",
        "cmd": 'curl -u "a:[masked]" -H "Cookie: [masked]" --password "[masked]"',
        "B_PWD": "[masked]",
        "n": 1,
    }


def test_no_line_that_a_signature_knows_is_changed():
    """This ensures that a masked bundle gives the same verdict as its logs."""
    lines = [line for signature in ruleset().signatures for line in signature.matches]
    assert [line for line in lines if mask(line) != line] == []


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
