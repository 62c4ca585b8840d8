"""The names and defaults that saved models rely on. `python -m tests.formats.saved.vocabulary` lists new ones.

A "function" of sizes is version 1's, and an "operation" is version 2's.
"""

import dataclasses
import typing
from pathlib import Path

from lanewise.formats.saved import formulas, names, records, version_1
from lanewise.graph.operation import Operation

LIST = Path(__file__).with_name("vocabulary.txt")
DEFAULTS = LIST.with_name("defaults.txt")


def fields_of(kind, prefix):
    """Each field's path, those of inner records too, and whether a file may leave it out."""
    if dataclasses.is_dataclass(kind):
        defaults = {f.name for f in dataclasses.fields(kind) if {f.default, f.default_factory} != {dataclasses.MISSING}}
    else:
        defaults = kind._field_defaults
    for name, hint in records.annotations_of(kind).items():
        if name != "op":
            yield f"{prefix}.{name}", name in defaults
        hints = [hint]
        for inner in hints:
            hints += typing.get_args(inner)
            if records.is_record(inner) and not issubclass(inner, Operation) and ".graph." not in inner.__module__:
                yield from fields_of(inner, f"{prefix}.{name}")


def current():
    """Each name, and whether it may be new without making older files unreadable."""
    found = {f"function {name}": True for name in version_1.NAMES}
    found |= {f"operation {name}": True for name in (*formulas.FUNCTIONS, names.SYMBOL)}
    found |= {f"recipe {names.deferred_class(name).format}": True for name in ("onnx", "tflite")}
    for op, kind in names.operations().items():
        found |= {op: True, **dict(fields_of(kind, op))}
    return found


def defaults():
    """What each attribute means where a file leaves it out."""
    fields = ((op, field) for op, kind in names.operations().items() for field in dataclasses.fields(kind))
    return {
        f"{op}.{f.name} = {f.default!r}" for op, f in fields if f.default is not dataclasses.MISSING and f.name != "op"
    }


def listed(file=LIST):
    return set(file.read_text().splitlines()) if file.exists() else set()


if __name__ == "__main__":
    for file, lines in (LIST, current().keys()), (DEFAULTS, defaults()):
        file.write_text("".join(f"{line}\n" for line in sorted(listed(file) | lines)))
