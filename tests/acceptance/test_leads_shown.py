"""Leads in the terminal, the HTML report, the API and the job's page. All logs here are synthetic."""

import json

from pydantic import TypeAdapter

from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.engine import Diagnosis
from helpers.command import attribution
from helpers.support import diagnose, ruleset, write

LEAD = "[rank2]: shard reader: waiting on <b>a lock</b>"
ESCAPED = "waiting on &lt;b&gt;a lock&lt;/b&gt;"
LOG = ["step 1 loss 2.1", "step 2 loss 2.0", LEAD, *(f"[rank{rank}]: closing the writer" for rank in range(4))]
TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "    main()"]


def test_the_terminal_and_the_html_report_quote_a_lead_with_its_reason(tmp_path):
    write(tmp_path, {"train.log": LOG})
    _, report, _ = attribution("diagnose", "train.log", "--html", "job.html", cwd=tmp_path)
    assert "Leads        Of 4 ranks, only rank 2 printed it:\n" in report
    assert f"train.log:3  {LEAD}\n" in report
    assert ESCAPED in (tmp_path / "job.html").read_text()


def test_a_known_cause_comes_first_and_has_two_leads_at_most(tmp_path):
    rare = [f"[rank2]: reader: waiting on the {word}" for word in ("lock", "pipe", "queue")]
    write(tmp_path, {"train.log": [*LOG, *rare, *TRACEBACK, "KeyError: 'label'"]})
    _, report, _ = attribution("diagnose", "train.log", cwd=tmp_path)
    assert report.index("KeyError") < report.index("Leads")
    assert report.count("waiting on") == 2


def test_a_failure_without_a_root_quotes_its_first_symptom(tmp_path):
    exit_line = "srun: Terminating StepId=77.0"
    write(tmp_path, {"train.log": ["gridfs: volume rejected the write", exit_line]})
    _, report, _ = attribution("diagnose", "train.log", cwd=tmp_path)
    assert report.index("train.log:1  gridfs") < report.index(f"train.log:2  {exit_line}")


def test_the_api_and_the_page_show_a_stored_lead(site, slurm):
    slurm.add("1", log=LOG)
    with site.client() as client:
        stored = client.post("/v1/diagnoses", json={"job_id": "1"}).json()
        assert [(lead["line"], lead["text"]) for lead in stored["leads"]] == [(3, LEAD)]
        assert ESCAPED in client.get(f"/diagnoses/{stored['id']}").text


def test_a_diagnosis_stored_without_leads_shows_its_unrecognised_errors():
    stored = json.loads(diagnose({"train.log": ["gridfs: volume rejected the write"]}).to_json())
    del stored["leads"], stored["symptoms"][0]["cause"]
    diagnosis = TypeAdapter(Diagnosis).validate_python(stored)
    assert diagnosis.leads == ()
    assert [lead.text for lead in JobReport(diagnosis, ruleset().causes).leads] == ["gridfs: volume rejected the write"]
