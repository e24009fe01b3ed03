"""Puts the service together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, FastAPI
from pydantic.json_schema import models_json_schema

from gpu_attribution.api import problems
from gpu_attribution.api.context import Context, may_read
from gpu_attribution.api.guards import Guards
from gpu_attribution.api.metrics import registry_of
from gpu_attribution.api.routes import (
    attributions,
    corrections,
    diagnoses,
    fleet_racks,
    fleet_reliability,
    fleet_suspects,
    knowledge,
    probes,
    supplies,
)
from gpu_attribution.api.schemas import AttributionRequest
from gpu_attribution.blueprint.runtime.request_runner import Dispatcher
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.dashboard.mounting import mount
from gpu_attribution.dashboard.site import Site


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the schema of the one body that is not read by FastAPI."""
        document = super().openapi()
        schemas = document["components"]["schemas"]
        if "AttributionRequest" not in schemas:
            _, own = models_json_schema(
                [(AttributionRequest, "validation")], ref_template="#/components/schemas/{model}"
            )
            schemas |= own["$defs"] | schemas
        return document


def create_app(service: Service, *, demo: bool = False, startup_token: str | None = None) -> FastAPI:
    dispatcher = Dispatcher(service)
    site = Site(service.database, service.pipeline.ruleset, service.config, demo, startup_token)
    metrics = registry_of(service, dispatcher.handoff.queue if dispatcher.handoff else None)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        scans = CapacityLimiter(service.config.server.parallel)
        app.state.context = Context(service, dispatcher, metrics, scans, site.view)
        dispatcher.start()
        yield
        await to_thread.run_sync(dispatcher.stop)

    app = _App(
        title="Attribution",
        summary="Finds the root cause of a failed distributed GPU job.",
        description="Fields may be added, and enumerations may grow.",
        version="1",
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        # Both pages load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
    )
    for routes in (
        diagnoses,
        corrections,
        attributions,
        supplies,
        knowledge,
        fleet_reliability,
        fleet_suspects,
        fleet_racks,
    ):
        app.include_router(routes.router, dependencies=[Depends(may_read)])
    app.include_router(probes.router)
    mount(app, site)
    problems.install(app)
    app.add_middleware(Guards, settings=service.config.server)
    return app
