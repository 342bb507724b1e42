"""What `check` returns."""

from dataclasses import dataclass
from typing import Any

from betahat.assess.remedies import Remedy
from betahat.core.errors import counted
from betahat.core.notes import Note
from betahat.results.printing import Printable, Printout, Section


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a model.

    `size` depends on the `kind`. nonlinearity: the curve over the noise. collinearity: the variance
    inflation factor. outliers: their share of the squared residuals. heteroscedasticity: the
    greatest spread over the least. autocorrelation: the correlation. overdispersion: the
    fit's Pearson statistic over its residual degrees of freedom.
    """

    kind: str
    size: float
    message: str
    terms: tuple[str, ...] = ()
    # The worst first, counting from 0.
    rows: tuple[int, ...] = ()
    remedies: tuple[Remedy, ...] = ()

    def __str__(self) -> str:
        return self.message


# A finding, or what was seen of a kind of fault that is not there.
Outcome = Finding | tuple[str, str]


@dataclass(frozen=True, repr=False)
class Check(Printable):
    title: str
    findings: list[Finding]
    # For each kind of fault that was looked for and not found, what was seen.
    passed: dict[str, str]
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(cls, title: str, outcomes: list[Outcome], notes: list[Note]) -> Check:
        findings = [each for each in outcomes if isinstance(each, Finding)]
        return cls(
            title,
            findings,
            dict(each for each in outcomes if isinstance(each, tuple)),
            tuple(notes),
        )

    @property
    def verdict(self) -> str:
        kinds = list(dict.fromkeys(finding.kind for finding in self.findings))
        if kinds:
            return f"Found {counted(len(kinds), 'kind')} of problem: {', '.join(kinds)}."
        if any(note.kind == "unchecked" for note in self.notes):
            return "The fit could not be checked."
        doubted = any(note.warning for note in self.notes)
        return "The checks found no problem" + (", but the fit has warnings." if doubted else ".")

    def to_plain(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "findings": [
                vars(f) | {"remedies": [vars(r) for r in f.remedies]} for f in self.findings
            ],
            "passed": self.passed,
            "notes": [vars(note) for note in self.notes],
        }

    def printout(self) -> Printout:
        sections = [
            Section(f"{f.kind.title()}: {f.message}", [(str(r), r.call) for r in f.remedies])
            for f in self.findings
        ]
        if self.passed:
            sections.append(
                Section("Passed:", [(f"{k.title()}: {v}", "") for k, v in self.passed.items()])
            )
        return Printout(self.title, [self.verdict], notes=self.notes, sections=sections)
