"""No secret in a job's log or command line reaches a diagnosis, the store or a bundle. The job is synthetic."""

import json

import pytest

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.store import tables
from helpers.support import diagnose_paths, read

# Built here, so that no scanner takes this file for a leak.
SECRET = "0a1b2c3d4e" * 4
TRACE = [
    f"+ wandb login {SECRET}",
    f"+ export SERVICE_KEY={SECRET} DB_PWD={SECRET}",
    f"+ docker login -u ana -p {SECRET} registry.example.com",
    "machine example.com",
    "  login ana",
    f"  password {SECRET}",
]


@pytest.mark.parametrize(
    "error",
    [
        f"subprocess.CalledProcessError: Command '['wandb', 'login', '{SECRET}']' returned non-zero exit status 1.",
        f"RuntimeError: failed: curl -u ana:{SECRET} https://example.com/data",
        f"OSError: cannot clone https://{SECRET}@example.com/model.git",
        f"ValueError: bad settings: password = {SECRET}",
        f"ValueError: refused, with headers {{'Cookie': 'sid={SECRET}'}}",
    ],
    ids=["wandb", "curl", "URL", "password", "cookie"],
)
def test_it_is_hidden_everywhere_and_the_bundle_gives_the_same_verdict(site, slurm, tmp_path, error):
    log = [*TRACE, "Traceback (most recent call last):", '  File "train.py", line 5, in <module>', "    main()", error]
    slurm.add("1", log=log, SubmitLine=f"sbatch --export=ALL,DB_PWD={SECRET} train.sh", JobName=f"API_KEY={SECRET}")
    stored = site.diagnose("1")
    assert site.run("bundle", "--job", "1", tmp_path / "bundle")[0] == 0
    with site.database.reading() as connection:
        kept = connection.execute(tables.evidence.select()).all()
    texts = [stored.to_json().encode(), *read(tmp_path / "bundle").values()]
    texts += [zstd.decompress(row.content) + json.dumps(row.about).encode() for row in kept]
    assert "[masked]" in stored.symptoms[0].evidence[0].text and kept
    assert [text for text in texts if SECRET[:12].encode() in text] == []
    again = diagnose_paths(tmp_path / "bundle/input")
    assert (again.cause, again.summary, again.workload) == (stored.cause, stored.summary, stored.workload)
