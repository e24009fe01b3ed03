"""Reads and writes a topology as JSON, for `fleet racks --save` and for a job's evidence. See docs/how-to/racks.md."""

import json
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpu_attribution.engine import InputError
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.model.grouping import group_by
from gpu_attribution.engine.model.inputs import NodeState, State
from gpu_attribution.engine.text.hostlist import expand
from gpu_attribution.engine.text.wording import printable
from gpu_attribution.rules.parsers.topology.model import JobKind, RunningJob, Topology, group_by_domain


def _expand_nodes(value: object) -> object:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = ",".join(value)
    if not isinstance(value, str):
        return value
    try:
        return expand(value) if value else ()
    except InputError as error:
        raise ValueError(str(error)) from error


_Nodes = Annotated[tuple[str, ...], BeforeValidator(_expand_nodes)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _NodeStates(_StrictModel):
    nodes: _Nodes
    state: State
    reason: str | None = None
    partitions: tuple[str, ...] = ()


class _Job(_StrictModel):
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/+-]*$")]
    nodes: _Nodes
    kind: JobKind = "other"
    cost: Annotated[float, Field(ge=0, le=1e12)] = 1.0
    name: str | None = None
    user: str | None = None


class _StateFile(_StrictModel):
    nvlink_domains: dict[str, _Nodes]
    source: str | None = None
    scheduler: str | None = None
    enforced: bool = False
    as_of: AwareDatetime | None = None
    states: tuple[_NodeStates, ...] = ()
    suspects: _Nodes = ()
    jobs: tuple[_Job, ...] = ()
    segment: Annotated[int, Field(ge=1)] | None = None


def load(text: str) -> Topology:
    """A later entry of `states` overrides an earlier one."""
    try:
        saved = _StateFile.model_validate(json.loads(text))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise ValueError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if len({job.id for job in saved.jobs}) < len(saved.jobs):
        raise ValueError("jobs: two of them have the same id")
    return Topology(
        domains=group_by_domain((name, node) for name, nodes in saved.nvlink_domains.items() for node in nodes),
        source=saved.source and printable(saved.source),
        scheduler=saved.scheduler,
        enforced=saved.enforced,
        as_of=saved.as_of,
        states={
            node: NodeState(each.state, each.reason and printable(each.reason), each.partitions)
            for each in saved.states
            for node in each.nodes
        },
        suspects=frozenset(saved.suspects),
        jobs=tuple(RunningJob(**vars(job)) for job in saved.jobs),
        segment=saved.segment,
    )


def dump(topology: Topology) -> str:
    # Names are not folded into ranges, which are slow to expand.
    nodes_by_state = group_by(sorted(topology.states), topology.state_of)
    saved = {
        # This key comes first, because the file is recognised by its first bytes.
        "nvlink_domains": {name: ",".join(nodes) for name, nodes in topology.domains.items()},
        **{name: getattr(topology, name) for name in ("source", "scheduler", "enforced", "as_of", "segment")},
        "states": [{"nodes": ",".join(nodes), **vars(state)} for state, nodes in nodes_by_state.items()],
        "suspects": ",".join(sorted(topology.suspects)),
        "jobs": [vars(job) | {"nodes": ",".join(job.nodes)} for job in topology.jobs],
    }
    return to_json(saved) + "\n"
