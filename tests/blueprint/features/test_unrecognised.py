import pytest

from gpu_attribution.blueprint.features.corrections import unrecognised
from gpu_attribution.blueprint.features.corrections.unrecognised import draft_signature, find_unrecognised, line_shape
from gpu_attribution.rules.loading.catalog import load_ruleset
from gpu_attribution.rules.loading.check import check_ruleset
from helpers.builders.corrected_jobs import NO_SEAT, current, say
from helpers.sites import NO_MODULE

SHAPES = {
    "[rank3]: loader: cannot open shard /data/a/part-0007.tar": "loader: cannot open shard <*>",
    " 12: [2026-03-04 12:00:01,123] loader: cannot open shard s3://b/c.tar": "loader: cannot open shard <*>",
    "2026-03-04T12:00:01Z SyncError: peer 10.0.0.7:443 (gpu-12) refused 'x y'": "SyncError: peer <*> (<*>) refused <*>",
    "Mar  4 12:00:01 gpu-1 kernel: [ 12.000001] acme0: fatal  fence at 0xdeadbeef": "fatal fence at <*>",
    'E0304 12:00:01.5 77 a.cc:9] quota failed for {"a": [1, 2, 3]} \\ $x': "quota failed for {<*>: [<*>]} \\ $x",
    "S3Error: can't list, it isn't there; token=[masked] and so fo ...": "S3Error: can't list, it isn't there; token=<*> and so",
}


@pytest.mark.parametrize(("line", "shape"), SHAPES.items())
def test_variable_parts_fold(line, shape):
    assert str(line_shape(line)) == shape


def test_drafts_pass_the_check_once_they_have_a_cause(tmp_path):
    examples = {}
    for line in SHAPES:
        examples.setdefault(line_shape(line), []).append(line)
    drafts = "\n".join(draft_signature(shape, lines, None) for shape, lines in examples.items())
    (tmp_path / "site.toml").write_text(drafts.replace("FILL-IN", "storage.unavailable"))
    assert check_ruleset(load_ruleset([tmp_path])).problems == []
    assert draft_signature(line_shape("error0 12"), ["error0 12"], None) is None


def test_lines_are_counted_by_jobs_and_users(monkeypatch, any_site, slurm):
    for job, user in enumerate(("u1", "u1", "u2"), 1):
        slurm.add(str(job), log=[NO_SEAT.format(rank, job, 2 * job) for rank in range(4)], User=user)
    slurm.add("4", log=["fatal: the kettle is empty"])
    slurm.add("5", log=["all is well"])
    slurm.add("6", log=[NO_SEAT.format(0, 0, 0), NO_MODULE])
    any_site.sweep()
    say(any_site, current(any_site, "1"), cause="app.environment")
    found = find_unrecognised(any_site.database, 0, None, limit=9, min_jobs=1)
    assert [(each.line, each.jobs, each.users) for each in found.items] == [
        ("vault-agent: fatal: no licence seat left on host <*> after <*> tries", 3, 2),
        ("the kettle is empty", 1, 1),
    ]
    assert (found.attempts_read, found.attempts_without_lines, found.truncated) == (5, 1, False)
    assert 'cause = "app.environment"' in found.items[0].signature
    assert len(find_unrecognised(any_site.database, 0, None, limit=9, min_jobs=2).items) == 1
    monkeypatch.setattr(unrecognised, "_MAX_ATTEMPTS", 2)
    bounded = find_unrecognised(any_site.database, 0, None, limit=9, min_jobs=1)
    assert (bounded.attempts_read, bounded.truncated) == (2, True)
    assert find_unrecognised(any_site.database, 0, "other", limit=9, min_jobs=1).attempts_read == 0
