"""Sends one webhook its alerts, in order, and waits longer after each failure."""

import json
import logging
import math
import time
from collections.abc import Mapping

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.features.advice.current import current_advice
from gpu_attribution.blueprint.features.advice.node_state import COMMAND_WAIT_SECONDS
from gpu_attribution.blueprint.features.alerts.content import MAX_LISTED, Content, with_links
from gpu_attribution.blueprint.features.alerts.incidents import STALL, rebuild_after_correction
from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered, Webhook
from gpu_attribution.blueprint.store.alerts import PENDING, REJECTED, SENT, Alert, Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import duration, plural

_FIRST_WAIT, _LONGEST_WAIT = 5, 300
# After this many, the alert itself is suspected.
_TRIES_IN_ORDER = 3

log = logging.getLogger(__name__)


class AlertSender:
    """Its caller holds the webhook's lock."""

    def __init__(self, config: Config, database: Database, name: str, causes: Mapping[str, Cause]) -> None:
        self._config, self._database, self._name, self._causes = config, database, name, causes
        self._deliveries, self._diagnoses = Deliveries(database), Diagnoses(database)
        self._webhook = Webhook(config.alerts.webhooks[name])

    def run(self) -> None:
        oldest = int(time.time() - self._config.alerts.give_up_after.total_seconds())
        if expired := self._deliveries.expire(self._name, oldest):
            log.error("webhook %s: gave up on %s (alerts.give_up_after)", self._name, plural(expired, "alert"))
        failures, _ = self._deliveries.backoff(self._name)
        while alert := self._deliveries.oldest_pending(self._name):
            failure = self._try(alert)
            if failure and not failure.down and alert.tries + 1 >= _TRIES_IN_ORDER:
                failure = self._try_past(alert, failure)
            if failure:
                wait = max(failure.retry_after, min(_FIRST_WAIT * 2 ** min(failures, 16), _LONGEST_WAIT))
                self._deliveries.set_backoff(self._name, failures + 1, math.ceil(time.time() + wait))
                log.warning("webhook %s failed, and is tried again in %s: %s", self._name, duration(wait), failure)
                return
            if failures:
                failures = 0
                self._deliveries.set_backoff(self._name, 0, 0)

    def _try_past(self, stuck: Alert, failure: NotDelivered) -> NotDelivered | None:
        """If the receiver takes another alert and then still not this one, it is this one that is at fault."""
        other = self._deliveries.least_tried(stuck)
        if other is None:
            return failure
        if self._as_corrected(other) is None:
            self._deliveries.mark_overruled(other)
            return failure
        return self._try(other, excuse=False) or self._try(stuck, last=True)

    def _try(self, alert: Alert, *, last: bool = False, excuse: bool = True) -> NotDelivered | None:
        """None if it was sent or overruled, or, with `excuse`, rejected for good."""
        if (content := self._as_corrected(alert)) is None:
            self._deliveries.mark_overruled(alert)
            log.info("webhook %s is not sent alert %s, as an operator has overruled it", self._name, alert.uid)
            return None
        try:
            self._webhook.post(self._as_of_now(alert, content))
        except NotDelivered as failure:
            rejected = failure.rejected or (last and not failure.down)
            self._deliveries.record_try(alert, REJECTED if rejected else PENDING, str(failure))
            if rejected:
                log.error("webhook %s rejected alert %s, which is set aside: %s", self._name, alert.uid, failure)
            return None if rejected and excuse else failure
        self._deliveries.record_try(alert, SENT, None)
        log.info("alerted %s: %s", self._name, content["title"])
        return None

    def _as_corrected(self, alert: Alert) -> Content | None:
        """None if nothing is left of it after what operators have said while it waited."""
        first = self._diagnoses.get(int(alert.content["diagnosis"]["id"]))
        if not (first and first.overruled) or alert.content["kind"] == STALL:
            return alert.content
        jobs = filter(None, (self._diagnoses.get(each) for _, each in self._deliveries.jobs(alert)))
        return rebuild_after_correction(alert.content, jobs, self._causes)

    def _as_of_now(self, alert: Alert, content: Content) -> Content:
        """By the time an alert arrives, its node may have been drained or repaired, or be one of too many."""
        nodes, advice = content["nodes"], []
        if nodes and (record := self._diagnoses.get(int(content["diagnosis"]["id"]))):
            advice = current_advice(self._database, self._config, record.diagnosis, COMMAND_WAIT_SECONDS)
            advice = [each for each in advice if each.node in nodes]
        content = with_links(content, self._deliveries.jobs(alert), self._config)
        return content | {"current_advice": json.loads(to_json(advice[:MAX_LISTED]))}
