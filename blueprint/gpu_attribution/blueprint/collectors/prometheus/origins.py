"""Works out which cluster a series comes from."""

from collections.abc import Mapping

from gpu_attribution.blueprint.collectors import clusters
from gpu_attribution.blueprint.collectors.clusters import SourceOrigin
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine.model.hosts import short_name

CLUSTER_SETTING = "`cluster_label` or `matchers` under [prometheus]"


class SeriesOrigins:
    def __init__(self, settings: PrometheusSettings) -> None:
        self._node_labels = settings.node_labels
        # An operator who names such a label has chosen the cluster already.
        self._chosen = bool(settings.cluster_label or settings.matchers.keys() & set(clusters.CLUSTER_LABELS))
        # The labels that a query must keep.
        self.labels = (
            () if self._chosen else tuple(e for e in clusters.DISTINGUISHING_LABELS if e not in settings.matchers)
        )

    def of(self, labels: Mapping[str, str], node: str) -> SourceOrigin:
        """Exporters spell a host differently, so only series that name it in the same labels are compared."""
        name = short_name(node).lower()
        naming = [e for e in self._node_labels if short_name(labels.get(e, "").partition(":")[0]).lower() == name]
        domain = "" if self._chosen else next(filter(None, (clusters.domain_of(labels[e]) for e in naming)), "")
        return SourceOrigin(",".join(naming), node, domain, clusters.labels_of(labels.get, self.labels))
