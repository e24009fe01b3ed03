"""Names the attempt to diagnose: by the scheduler's id, or, with no scheduler, by a window and a node list."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.engine import Workload
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.clock import parse_zone

# The `scheduler` of a job that no scheduler is asked about.
STATIC = "static"

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]


class Lookup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    job_id: Annotated[Name, Field(examples=["4711"])]
    cluster: Name | None = None
    attempt: Annotated[int, Field(ge=1, le=10**6, description="From 1; by default the latest that ran.")] | None = None
    refresh: Annotated[bool, Field(description="Diagnose again, although a final diagnosis is stored.")] = False
    start: Annotated[datetime | None, Field(description="With `nodes`: ask no scheduler.")] = None
    end: datetime | None = None
    nodes: Annotated[list[str] | str | None, Field(description="Names, or a hostlist.")] = None
    state: Annotated[Name | None, Field(description="With `nodes`: how the job ended, such as FAILED.")] = None

    @model_validator(mode="after")
    def _check_static_job(self) -> Self:
        if self.start or self.end or self.nodes is not None or self.state:
            if not (self.start and self.nodes):
                raise ValueError("a job that no scheduler is asked about needs both `start` and `nodes`")
            if "/" in self.job_id or "/" in (self.cluster or "") or ".." in (self.job_id, self.cluster):
                raise ValueError("`job_id` and `cluster` go into paths, and cannot name a folder")
        return self

    def static_attempt(self, zone: str) -> Attempt | None:
        """The attempt that the request itself describes; None if the scheduler is to be asked."""
        if self.start is None:
            return None
        try:
            job = JobFile.parse({"start": self.start, "end": self.end, "nodes": self.nodes, "timezone": zone})
        except ValueError as error:
            raise WrongCall(str(error)) from error
        start, end = job.window(parse_zone(zone))
        workload = Workload(
            id=self.job_id,
            attempt=self.attempt,
            cluster=self.cluster,
            scheduler=STATIC,
            state=self.state,
            start=start,
            end=end,
            nodes=job.nodes,
        )
        return Attempt(workload=workload)
