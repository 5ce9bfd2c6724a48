"""Subject configurations that use a class other than the queue's default one."""

import pkgutil
from dataclasses import dataclass

from benchmarks.subjects import SubjectConfig
from benchmarks.subjects.base import Subject, SubjectOptions


@dataclass(frozen=True, kw_only=True)
class SubjectVariant(SubjectConfig):
    """A `SubjectConfig` that instantiates `class_path` instead of the subject's default class."""

    # "module:Class" in this package. The class takes `arguments` after the options.
    class_path: str
    arguments: tuple[object, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.class_path, *map(str, self.arguments), "on", self.store])

    def _create_subject(self, options: SubjectOptions) -> Subject:
        return pkgutil.resolve_name(f"{__package__}.{self.class_path}")(options, *self.arguments)
