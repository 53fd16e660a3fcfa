"""The object that `torchparity review --json` prints, with types for its main fields."""

from __future__ import annotations

import json
from typing import Any, Literal


class _Fields(dict[str, Any]):
    """A JSON object whose keys are also attributes. A declared field that JSON left out is None."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in type(self).__annotations__:
            raise AttributeError(name)
        return self.get(name)


class Source(_Fields):
    """A line of code."""

    file: str
    line: int
    text: str


class Finding(_Fields):
    """One named cause of a difference."""

    id: str
    kind: str
    stage: str
    summary: str
    explanation: str
    fix: str
    allowed: bool
    source: Source | None
    reference_source: Source | None


class Scope(_Fields):
    """What the verdict covers."""

    max_length: int
    max_batch: int
    max_d_model: int
    dtypes: list[str]
    modes: list[str]
    untried: list[str]


class Report(_Fields):
    """The result of a review. It prints as the command's text."""

    verdict: Literal["pass", "fail", "error"]
    error: str | None
    findings: list[Finding]
    scope: Scope | None
    passed: int
    failed: int
    skipped: int
    notes: list[str] | None

    def __init__(self, printed: str, text: str) -> None:
        super().__init__(json.loads(printed, object_hook=_Fields))
        self._text = text
        self["findings"] = [Finding(finding) for finding in self.findings or []]
        for finding in self.findings:
            finding.update({k: Source(finding[k]) for k in ("source", "reference_source") if k in finding})
        if self.scope:
            self["scope"] = Scope(self.scope)

    def __repr__(self) -> str:
        return self._text
