"""Has an attempt diagnosed and stored, here or by the service."""

import time

from pydantic import TypeAdapter

from gpu_attribution.blueprint.core.backend import HttpBackend
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt, BackendError, retrying
from gpu_attribution.engine import Diagnosis, Workload
from gpu_attribution.engine.text.wording import shorten

_REQUEST_POLL_SECONDS = 0.5
_LONGEST_WAIT = 20


def diagnose_and_store(config: Config, attempt: Attempt) -> Diagnosis:
    if server := config.hook.server:
        return retrying(lambda: ask_service(server, attempt.workload), server.retries, server.timeout)
    from gpu_attribution.blueprint.runtime.service import Service

    return Service.of(config).answer(attempt).record.diagnosis


def ask_service(server: HttpBackend, workload: Workload) -> Diagnosis:
    """The hook's deadline ends the wait for a request that stays pending."""
    import httpx

    lookup = {"job_id": workload.id, "cluster": workload.cluster, "attempt": workload.attempt}
    wait = {"wait": min(_LONGEST_WAIT, server.timeout / 2)}
    try:
        with httpx.Client(
            base_url=server.url, headers=server.headers(), verify=server.tls(), timeout=server.timeout
        ) as client:
            response = client.post("/v1/diagnoses", json=lookup, params=wait)
            followed = response.status_code == httpx.codes.ACCEPTED
            while response.status_code == httpx.codes.ACCEPTED:
                time.sleep(_REQUEST_POLL_SECONDS)
                response = client.get(f"/v1/requests/{response.json()['id']}")
        if response.is_success and (body := response.json()["diagnosis"] if followed else response.json()):
            return TypeAdapter(Diagnosis).validate_python(body)
    except httpx.HTTPError as error:
        raise BackendError(f"{server.url}: {error or type(error).__name__}", transient=True) from error
    except (ValueError, LookupError, TypeError) as error:
        raise BackendError(f"{server.url} did not answer with a diagnosis") from error
    problem = f"{server.url} answered {response.status_code}: {shorten(response.text, 300)}"
    raise BackendError(problem, transient=response.status_code in (429, 502, 503, 504))
