"""The workloads that subjects run. To add one, subclass `Workload` as a frozen dataclass."""

from abc import ABC, abstractmethod

from benchmarks.subjects import SubjectConfig

type Metrics = dict[str, float]


class Workload(ABC):
    """The base class of measurements that run on any subject."""

    @abstractmethod
    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics | Workload:
        """Measure on an empty database. If the run is too short, return a larger workload."""
