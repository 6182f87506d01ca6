"""NVML's field values: many readings in one call, each with a return code of its own."""

from collections.abc import Sequence

from gpuwatch.collect.nvml.library import Handle

# The member of the value's union that holds each of NVML's value types.
_UNION_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "uiVal")))


def read_field_values(gpu: Handle, fields: Sequence[int | tuple[int, int]]) -> list[int | None]:
    """A field is its id, or its id and a scope such as a link's number."""
    answers = gpu.ask("nvmlDeviceGetFieldValues", tuple(fields)) if fields else None
    if answers is None:
        return [None] * len(fields)
    values = (
        None if answer.nvmlReturn else getattr(answer.value, _UNION_MEMBERS.get(answer.valueType, ""), None)
        for answer in answers
    )
    return [value if isinstance(value, int) else None for value in values]
