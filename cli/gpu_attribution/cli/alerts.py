"""`alerts list`, `alerts test` and `alerts retry`."""

import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpu_attribution.cli import options

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.store.alerts import Alert, Deliveries
from gpu_attribution.cli.render.terminal import note, table

app = typer.Typer(rich_markup_mode=None)
commands = typer.Typer(help="List, test and retry alerts.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(commands, name="alerts")

OnlyWebhook = Annotated[str | None, typer.Option("--webhook", metavar="NAME", help="Only this one's.")]


@commands.command("list")
def list_alerts(
    context: typer.Context,
    webhook: OnlyWebhook = None,
    state: Annotated[
        str | None, typer.Option(metavar="S", help="pending, sent, rejected, expired or overruled.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="How many.")] = 20,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the latest alerts, and how their delivery went."""
    from gpu_attribution.blueprint.store.alerts import STATES, Deliveries
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.errors import WrongCall
    from gpu_attribution.engine.model.diagnosis import to_json

    if state and state not in STATES:
        raise WrongCall(f"--state: should be one of {', '.join(STATES)}")
    settings = options.configuration(context, config)
    deliveries = Deliveries(Database(settings.database()))
    found = deliveries.recent(limit, webhook and _chosen(settings, webhook)[0], state)
    items = [_described(each, deliveries, settings) for each in found]
    if as_json:
        print(to_json({"items": items}))
        return
    if not items:
        print("No alerts." if settings.alerts.webhooks else "No webhook is configured.", file=sys.stderr)
        return
    rows = [
        (f"{_moment(alert.created):%m-%d %H:%M}", alert.webhook, alert.state, each["job_count"], each["title"])
        for alert, each in zip(found, items, strict=True)
    ]
    head, *lines = table(("UTC", "Webhook", "State", ">Jobs", "Alert"), rows)
    terminal.show([head])
    for line, alert, each in zip(lines, found, items, strict=True):
        due = each["delivery"]["next_try_at"]
        trouble = f"{alert.uid}, try {alert.tries}: {alert.error}" + (f"; next at {due:%H:%M:%S}" if due else "")
        terminal.show([line, *(note(f"{'':13}{trouble}", "dim") if alert.error else ())])


@commands.command("test")
def send_test(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A webhook; by default each.")] = None,
    config: options.ConfigFile = None,
) -> None:
    """Send a test alert now, past filters and queue. Exits 1 if a receiver did not take it."""
    from gpu_attribution.blueprint.features.alerts.content import sample_alert, with_links
    from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered, Webhook

    settings, failed = options.configuration(context, config), False
    for each in _chosen(settings, name):
        try:
            Webhook(settings.alerts.webhooks[each]).post(with_links(sample_alert(), (), settings))
            print(f"{each}: delivered")
        except NotDelivered as error:
            print(f"{each}: not delivered: {error}")
            failed = True
    raise typer.Exit(int(failed))


@commands.command()
def retry(
    context: typer.Context,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Rejected or expired alerts.")] = None,
    webhook: OnlyWebhook = None,
    config: options.ConfigFile = None,
) -> None:
    """Send what is waiting now, and the named alerts that were given up. Exits 1 if any does not arrive."""
    from gpu_attribution.blueprint.runtime.service import Service
    from gpu_attribution.blueprint.store.alerts import PENDING, Deliveries
    from gpu_attribution.engine.errors import WrongCall

    options.start_logging()
    settings = options.configuration(context, config)
    names, service = _chosen(settings, webhook), Service.of(settings)
    deliveries = Deliveries(service.database)
    if ids and not sum(deliveries.requeue(name, ids) for name in names):
        raise WrongCall("no rejected or expired alert has such an id; see `attribution alerts list`")
    before = [deliveries.standing(name) for name in names]
    for name in names:
        deliveries.set_rest(name, 0, 0)
    service.alerts.deliver()
    failed = False
    for name, earlier in zip(names, before, strict=True):
        now = deliveries.standing(name)
        print(f"{name}: {now.sent - earlier.sent:,} sent, {now.states[PENDING]:,} waiting")
        failed = failed or now.failures > earlier.failures
    raise typer.Exit(int(failed))


def _chosen(settings: "Config", name: str | None) -> list[str]:
    from gpu_attribution.engine.errors import WrongCall

    names = list(settings.alerts.webhooks)
    if not names:
        raise WrongCall("no webhook is configured; add an [alerts.webhooks.NAME] table with a `url`")
    if name and name not in names:
        raise WrongCall(f"no webhook has that name, but {', '.join(names)}")
    return [name] if name else names


def _described(alert: "Alert", deliveries: "Deliveries", settings: "Config") -> dict[str, Any]:
    from gpu_attribution.blueprint.features.alerts.content import with_links
    from gpu_attribution.blueprint.store.alerts import PENDING

    due = deliveries.rest(alert.webhook)[1] if alert.state == PENDING else None
    delivery = {name: getattr(alert, name) for name in ("webhook", "state", "tries", "error")}
    delivery |= {"last_try_at": _moment(alert.tried), "next_try_at": _moment(due)}
    return with_links(alert.content, deliveries.jobs(alert), settings) | {"delivery": delivery}


def _moment(seconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None
