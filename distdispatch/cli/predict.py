"""`distdispatch predict`: a file's rows, with the answers of a job file's run."""

import json
from pathlib import Path

from absl import flags

from distdispatch.cli import file_flags, startup, stored_run
from distdispatch.cli.errors import UsageError
from distdispatch.text import listing, printable

USAGE = "distdispatch predict RUN FILE --output=FILE [flags]"
_OPTIONS = ("jit_compile", "micro_batch")


def define_flags(values: flags.FlagValues) -> None:
    meaning = "The file to write. Its ending names the format: .csv, .xlsx, .jsonl, ..."
    flags.DEFINE_string("output", None, meaning, flag_values=values)
    meaning = "How many of a classification's labels to give, the likeliest first."
    flags.DEFINE_integer("top", 1, meaning, 1, flag_values=values)
    stored_run.define_flags(values, _OPTIONS, takes_recipe=False)
    file_flags.define(values, is_labelled=False)
    startup.define_devices(values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    run, file = stored_run.parse_job_run(values, arguments, _OPTIONS)
    if file is None or not values.output:
        raise UsageError(f"Name the file to read, and the one to write. Usage: {USAGE}")
    from distdispatch.job_files import matching
    from distdispatch.tables import writing

    # A wrong file or value fails before TensorFlow loads.
    request, output = file_flags.request(values, file), Path(values.output).expanduser()
    table, tasks = matching.match(run.record.spec.tasks, request, is_labelled=False)
    writing.check_output(output, table)
    startup.parse_devices(values.devices)
    startup.load_tensorflow(values.verbose)
    from distdispatch.job_files.answering import Answerer

    strategy = startup.local_strategy(values)
    with startup.on_first_device(strategy):
        job = run.build(values, strategy)
        reader, loaded = run.load(job, strategy)
        answerer = Answerer(job, reader, table, tasks, values.top)
        answerer.write(output)
    if values.json:
        facts = {"step": loaded.step, "weights": "best" if loaded.best else "last"}
        print(json.dumps({**facts, "rows": answerer.rows, "columns": list(answerer.added)}))
        return
    print(f"Predicted {answerer.rows:,} rows with {stored_run.in_words(loaded)}")
    print(printable(f"Wrote {output}, with the new columns {listing(answerer.added, 20)}"))
