"""What a user should know about the rows and columns that a fit used."""

import re

import numpy as np

from betahat.core.errors import counted, listing
from betahat.core.notes import Note
from betahat.design.design import Design
from betahat.design.imputing import imputation_notes
from betahat.design.screening import Tally
from betahat.formula.tree import Name
from betahat.numerics.block import Block, row_numbers

# A name may end in id without a separator, as pid and userid do, unless it ends in such a word.
_IDENTIFIER = re.compile(
    r"(?i:(^|[_ .])(id|key|index)$)|[a-z]I[dD]$"
    r"|(?i:^(?!.*(aid|acid|lipid|fluid|liquid|solid|humid|rapid|oid|covid)$|(.*_)?(bid|mid)$).*id$)"
)


def _identifier_notes(design: Design, sample: Block | None) -> list[Note]:
    """For whole numbers that `.` took in, which count the rows or are named as identifiers."""
    found = []
    if sample is None or sample.size < 10 or not design.spec.swept_in:
        return []
    few, swept = sample.take(slice(200)), set(design.spec.swept_in)
    values = few.values()
    whole = (values == np.round(values)).all(axis=1)
    for (variable, *rest), place in design.coding.products.items():
        name, own = variable.node.label, values[place]
        if whole[place] and not rest and name in swept and design.kinds[name] == "number":
            counting = np.ptp(own - row_numbers(few.rows)) == 0 and own[0] - few.rows[0] in (0, 1)
            if counting or (_IDENTIFIER.search(name) and len(np.unique(own)) == len(own)):
                message = (
                    f"'.' took in {name}, which looks like an identifier. Leave it out with - "
                    f"{variable.text}."
                )
                found.append(Note("identifier", message, warning=True))
    return found


def _find_similar_levels(design: Design) -> list[Note]:
    variables = (*design.responses, *design.variables.values())
    factors = dict(design.keys) | {v.node.text: v.levels for v in variables if v.levels is not None}
    # A saved model needs no cluster's name, so a note quotes none.
    quotable = {
        *(v.node.text for v in variables),
        *(n.text for n in design.spec.keys.get("by", ())),
    }
    notes = []
    for text, levels in factors.items():
        if groups := levels.find_similar_names():
            shown = "; ".join(map(listing, groups[:3])) + "; ..." * (len(groups) > 3)
            message = (
                f"{text} has levels that differ only in case, spacing or a final period, and are "
                f"kept apart ({shown if text in quotable else counted(len(groups), 'set')}). "
                "If they mean the same, spell them alike."
            )
            # Short codes, such as the genotypes AA and Aa, often differ in case on purpose.
            is_doubtful = any(len(name) > 2 for names in groups for name in names)
            notes.append(Note("similar_levels", message, warning=is_doubtful))
    return notes


def design_notes(design: Design, tally: Tally, sample: Block | None) -> list[Note]:
    notes = [*design.spec.notes, *tally.notes(), *imputation_notes(design.states)]
    for text, state in design.states.items():
        if state.get("remark"):
            notes.append(Note("basis", f"In {text}, {state['remark']}.", warning="knots" in state))
    notes += _identifier_notes(design, sample) + _find_similar_levels(design)
    for variable in design.variables.values():
        label = variable.node.label
        if (
            variable.levels is None
            and isinstance(variable.node, Name)
            and design.kinds[label] == "date"
        ):
            notes.append(
                Note(
                    "date",
                    f"{label} is a date, measured in days since 1970-01-01: its "
                    "coefficient is per day.",
                )
            )
        elif variable.levels is not None and variable.width == 1:
            message = (
                f"{label} has only one level, {variable.levels.names[0]!r}, so it has no "
                "effect to estimate."
            )
            notes.append(Note("one_level", message, warning=True))
        elif variable.levels is not None and variable.width > max(10, 0.9 * tally.used):
            message = (
                f"{label} has {variable.width:,} levels in {counted(tally.used, 'row')}, "
                "so it looks like an identifier."
            )
            notes.append(
                Note(
                    "identifier",
                    f"{message} Leave it out with - {variable.text}.",
                    warning=True,
                )
            )
        elif (
            variable.levels is not None
            and design.kinds.get(label) == "text"
            and "NA" in variable.levels.places
        ):
            notes.append(
                Note(
                    "na_level",
                    f"'NA' is a level of {label}. If it marks a gap, read the file with "
                    "missing='NA'.",
                )
            )
    return notes
