"""`distdispatch inspect`: what a weights file holds, from its metadata alone."""

import json

from absl import flags

from distdispatch.cli import parsing, startup
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.weights.formats import detect
from distdispatch.weights.tensors import Tensor

USAGE = "distdispatch inspect PATH [flags]"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    given = parsing.parse_known(values, arguments)
    parsing.refuse_unknown(given, values)
    if len(given) != 1:
        raise UsageError(f"Give one path. Usage: {USAGE}")
    startup.prepare_to_read(given[0], values.verbose)
    with detect.open_weights(given[0]) as file:
        tensors = list(file.tensors.values())
    count, size = sum(t.size for t in tensors), sum(t.nbytes for t in tensors)
    if values.json:
        listed = [
            {
                "name": t.name,
                "layer_name": t.layer_name,
                "shape": t.shape,
                "dtype": t.dtype,
                "optimizer_state": t.is_optimizer,
            }
            for t in tensors
        ]
        print(
            json.dumps({"format": file.format, "tensors": listed, "values": count, "bytes": size})
        )
        return
    rows = [(t.name, t.shape, t.dtype, _remark(t)) for t in tensors]
    last = "layer name" if any(remark for *_, remark in rows) else ""
    print_table(["name", "shape", "dtype", last], rows, [])
    print(f"{file.format}: {len(tensors):,} tensors, {count:,} values, {size:,} bytes")


def _remark(tensor: Tensor) -> str:
    if tensor.is_optimizer:
        return "(optimizer state)"
    return "" if tensor.layer_name == tensor.name else tensor.layer_name or ""
