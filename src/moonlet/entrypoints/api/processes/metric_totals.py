"""Adds up the metrics of several processes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector


class SampleValue(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


class FamilyValues(NamedTuple):
    """A family of metrics as plain data."""

    name: str
    documentation: str
    type: str
    samples: Sequence[SampleValue]


def read_metrics(collector: Collector) -> list[FamilyValues]:
    families = []
    for family in collector.collect():
        samples = [SampleValue(sample.name, sample.labels, float(sample.value)) for sample in family.samples]
        families.append(FamilyValues(family.name, family.documentation, family.type, samples))
    return families


class MetricTotals(Collector):
    """Only the coordinator reports on the cores, so every sample that several processes have is a count or a sum."""

    def __init__(self, families: Iterable[FamilyValues]) -> None:
        self._families: dict[str, FamilyValues] = {}
        self._values: dict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = {}
        for family in families:
            self._add(family)

    def collect(self) -> Iterator[Metric]:
        for family in self._families.values():
            metric = Metric(family.name, family.documentation, family.type)
            for (name, labels), value in self._values[family.name].items():
                metric.add_sample(name, dict(labels), value)
            yield metric

    def _add(self, family: FamilyValues) -> None:
        self._families.setdefault(family.name, family)
        values = self._values.setdefault(family.name, {})
        for sample in family.samples:
            key = sample.name, tuple(sorted(sample.labels.items()))
            if sample.name == f"{family.name}_created":  # the time at which the series began
                values[key] = min(values.get(key, sample.value), sample.value)
            else:
                values[key] = values.get(key, 0) + sample.value
