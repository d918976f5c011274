"""What a run saves, and how it takes it back."""

import base64
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from distdispatch.devices.cluster.messages import Exchange
from distdispatch.policies.picker import Picker
from distdispatch.text import listing
from distdispatch.training.data.stream import ShardedStream, Stream
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.directory import RunDirectory, Saved
from distdispatch.training.saving.variables import Inventory

_logger = logging.getLogger("distdispatch")
_SHARES_A_SHUFFLE = (
    "shares a shuffle with another, so its order depends on timing; call shuffle once for each"
)


class Checkpoints:
    """On a cluster, every worker makes the same calls."""

    def __init__(
        self,
        directory: RunDirectory,
        inventory: Inventory,
        picker: Picker,
        run_state: RunState,
        streams: Mapping[str, Stream],
        exchange: Exchange,
    ) -> None:
        self._directory = directory
        self._inventory = inventory
        self._picker = picker
        self._state = run_state
        self._exchange = exchange
        # A stream that entries share is saved once, under the first of them.
        owners: dict[Stream, str] = {}
        for name, stream in streams.items():
            owners.setdefault(stream, name)
        self._streams = {name: stream for stream, name in owners.items()}
        self.saved_step: int | None = None

    def restore(self) -> None:
        """Takes back the newest sound checkpoint, if there is one, having checked that it fits."""
        saved = self._directory.read_newest()
        self._exchange.require_same(
            {"restored step": saved and saved.manifest["step"]},
            "Give them one directory on a shared file system.",
        )
        if saved is not None:
            self._check_fit(saved.manifest)
            self._inventory.assign(saved.arrays)
            self._picker.restore(saved.manifest["picker"])
            self._state.restore(saved.manifest)
            self._restore_streams(saved)
            self.saved_step = self._state.step
            _logger.info("Resuming from step %d.", self._state.step)
        self._directory.adopt()
        self._report_caveats()

    def save(self) -> None:
        if self.saved_step == self._state.step:
            return
        sources: dict[str, list[Any]] = {}
        positions: dict[str, bytes] = {}
        for name, stream in self._streams.items():
            places = [stream.save()]
            if isinstance(stream, ShardedStream):
                places = self._from_every_worker(*places[0])
            sources[name] = []
            for state, position in places:
                key = None if position is None else str(len(positions))
                if key is not None and position is not None:
                    positions[key] = position
                sources[name].append({**state, "position": key})
        manifest = {
            **self._state.state(),
            **self._picker.description(),
            "picker": self._picker.state(),
            "sources": sources,
            "positions": list(positions),
            "variables": self._inventory.records,
            "models": self._inventory.models,
        }
        self._directory.write(manifest, self._inventory.arrays(), positions)
        self._exchange.share("saved")
        self.saved_step = self._state.step

    def _from_every_worker(self, state: Any, position: bytes | None) -> list[Any]:
        places = self._exchange.share([state, position and base64.b64encode(position).decode()])
        return [(state, text and base64.b64decode(text)) for state, text in places]

    def _check_fit(self, manifest: Mapping[str, Any]) -> None:
        now = self._picker.description()
        difference = self._inventory.difference(manifest["variables"])
        if manifest["seed"] != now["seed"]:
            difference = f"its seed is {manifest['seed']}, and this run's is {now['seed']}"
        if manifest["entries"] != now["entries"]:
            then, here = manifest["entries"], now["entries"]
            start = next(i for i in range(len(here) + 1) if then[i : i + 1] != here[i : i + 1])
            difference = (
                f"from entry {start + 1} on it has {listing(then[start:]) or 'none'}, and this run "
                f"has {listing(here[start:]) or 'none'}"
            )
        if difference:
            raise ValueError(
                f"{self._directory.path} holds another run: {difference}. Choose another "
                "directory; dd.load_into can take weights from this one."
            )
        settings = ("weights", "policy", "picks_per_step")
        if changed := [key for key in settings if manifest.get(key) != now.get(key)]:
            _logger.warning("The run goes on with other %s than it had.", " and ".join(changed))

    def _restore_streams(self, saved: Saved) -> None:
        for name, stream in self._streams.items():
            places = saved.manifest["sources"].get(name, [])
            sharded = isinstance(stream, ShardedStream)
            worker, workers = self._exchange.replicas.place if sharded else (0, 1)
            if len(places) == workers:
                stream.restore(places[worker], saved.positions.get(places[worker]["position"]))
            else:
                _logger.warning(
                    "%s was read in %d shard(s), and is now read in %d, so it starts afresh.",
                    *(stream.label, len(places), workers),
                )

    def _report_caveats(self) -> None:
        affected: dict[str, list[str]] = {}
        readers = Counter(id(s) for stream in self._streams.values() for s in stream.shuffles())
        for name, stream in self._streams.items():
            shares = any(readers[id(shuffle)] > 1 for shuffle in stream.shuffles())
            if caveat := _SHARES_A_SHUFFLE if shares else stream.caveat():
                affected.setdefault(caveat, []).append(name)
        for caveat, names in affected.items():
            _logger.warning("The source of %s %s.", listing(names), caveat)
