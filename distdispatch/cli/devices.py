"""`distdispatch devices`: what a run would use."""

import json

from absl import flags

from distdispatch.cli import parsing, startup

USAGE = "distdispatch devices [flags]"


def define_flags(values: flags.FlagValues) -> None:
    startup.define_devices(values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    parsing.refuse_extra(parsing.parse_known(values, arguments), values)
    request = startup.parse_devices(values.devices)
    startup.load_tensorflow(values.verbose)
    from distdispatch.devices import local

    names = local.set_up_devices(request, fallback=values.fallback, split_gpus=values.split_gpus)
    gpus = local.gpu_count()
    all_reduce = "NCCL" if local.uses_collectives(names) else "ReductionToOneDevice"
    if values.json:
        print(json.dumps({"devices": names, "gpus": gpus, "all_reduce": all_reduce}))
    else:
        print(f"Devices: {', '.join(names)}\nGPUs found: {gpus}\nAll-reduce: {all_reduce}")
