"""What a run keeps of its job file, so that it needs neither the files nor the Hub to predict."""

import dataclasses
from pathlib import Path
from typing import Annotated

import msgspec

from distdispatch import atomic, run_format
from distdispatch.encoders.config import Config
from distdispatch.encoders.tokenizer import Tokenizer
from distdispatch.job_files.spec import SPLITS, Spec
from distdispatch.text import listing

FORMAT = 1
_TOKENIZER = "tokenizer.json"


class _Version(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class _Stored(_Version):
    job: Spec
    labels: dict[str, list[str]]
    encoder: Config
    longest: Annotated[int, msgspec.Meta(ge=3)]


@dataclasses.dataclass(frozen=True)
class Record:
    """`labels` has each task's, in the order of its head's outputs."""

    spec: Spec
    labels: dict[str, list[str]]
    config: Config
    tokenizer: Tokenizer

    def write(self, directory: Path) -> None:
        path = directory / run_format.JOB
        tasks = {
            name: msgspec.structs.replace(
                task, **{s: str(Path(p).absolute()) for s in SPLITS if (p := getattr(task, s))}
            )
            for name, task in self.spec.tasks.items()
        }
        spec = msgspec.structs.replace(self.spec, tasks=tasks)
        stored = _Stored(FORMAT, spec, self.labels, self.config, self.tokenizer.longest)
        with atomic.naming(path):
            path.parent.mkdir(exist_ok=True)
        atomic.write_bytes(path.with_name(_TOKENIZER), self.tokenizer.to_json().encode())
        atomic.write_bytes(path, msgspec.json.format(msgspec.json.encode(stored)))

    def require_same_run(self, directory: Path) -> None:
        """Raises unless a run in `directory` can go on with these tasks, labels and tokens."""
        if not run_format.list_checkpoints(directory):
            return
        try:
            stored = read(directory)
        except DamagedError:
            return  # It is written again. The heads' names still keep other labels out.
        if cause := _difference(stored, self):
            raise ValueError(
                f"The run in {directory} cannot go on: {cause}. Undo that, or train in a new "
                f"directory. There, --init_from={directory} starts from this run's encoder."
            )


class DamagedError(ValueError):
    """A run's record of its job is missing, or cannot be read."""


def read(directory: Path) -> Record:
    """Raises a ValueError if the record is damaged, or of a later format."""
    path = directory / run_format.JOB
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Version).format
        if version <= FORMAT:
            stored = msgspec.json.decode(content, type=_Stored)
            definition = path.with_name(_TOKENIZER).read_text("utf-8")
            labels = {name: stored.labels[name] for name in stored.job.tasks}
            tokenizer = Tokenizer.from_json(definition, stored.longest)
            return Record(stored.job, labels, stored.encoder, tokenizer)
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise DamagedError(
            f"{path.parent} is damaged: {error!s:.200}. The command that trained the run writes "
            "it again."
        ) from None
    raise ValueError(
        f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade distdispatch."
    )


def _difference(then: Record, now: Record) -> str | None:
    if list(then.labels) != list(now.labels):
        return f"it has the tasks {listing(then.labels)}, and the job {listing(now.labels)}"
    for name, task in now.spec.tasks.items():
        if task.kind != then.spec.tasks[name].kind:
            return f"its task {name!r} is of the kind {then.spec.tasks[name].kind}"
        had, has = set(then.labels[name]), set(now.labels[name])
        changes = {"now has": has - had, "no longer has": had - has}
        if found := [f"{verb} {listing(sorted(some))}" for verb, some in changes.items() if some]:
            return f"the task {name!r} has other labels. It {', and '.join(found)}"
    if then.config != now.config or not then.tokenizer.is_like(now.tokenizer):
        return f"it was trained with another encoder or tokenizer, {then.spec.encoder!r}"
    if then.spec.lora_rank != now.spec.lora_rank:
        return f"its lora_rank is {then.spec.lora_rank or 'not set'}"
    return None
