"""Saves and restores how far each source has been read."""

import base64
import copy
import logging
from collections.abc import Mapping

from distdispatch.data.stream import ShardedStream, Stream, StreamState
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.training.saving import migrations

_logger = logging.getLogger("distdispatch")


class Positions:
    """Has a state for each shard of each source. A shared source is under its first entry."""

    def __init__(self, streams: Mapping[str, Stream], exchange: Exchange) -> None:
        owners: dict[Stream, str] = {}
        for name, stream in streams.items():
            owners.setdefault(stream, name)
        self._streams = {name: stream for stream, name in owners.items()}
        self._exchange = exchange

    @property
    def need_every_worker(self) -> bool:
        are_sharded = any(isinstance(stream, ShardedStream) for stream in self._streams.values())
        return are_sharded and self._exchange.replicas.in_cluster

    def get_state(self) -> dict[str, list[StreamState]]:
        states = {}
        for name, stream in self._streams.items():
            own = stream.get_state()
            states[name] = self._gathered(own) if isinstance(stream, ShardedStream) else [own]
        return states

    def set_state(self, state: Mapping[str, list[StreamState]]) -> None:
        for name, stream in self._streams.items():
            shards = state.get(name, [])
            is_sharded = isinstance(stream, ShardedStream)
            worker, workers = self._exchange.replicas.place if is_sharded else (0, 1)
            if len(shards) == workers:
                stream.set_state(migrations.upgraded_position(shards[worker], stream))
            else:
                _logger.warning(
                    "%s was read in %d shard(s), and is now read in %d, so it starts afresh.",
                    stream.label,
                    len(shards),
                    workers,
                )

    def _gathered(self, own: StreamState) -> list[StreamState]:
        """Returns every worker's state. Messages are JSON, which cannot hold a record's bytes."""
        message = copy.deepcopy(own)
        if record := message.get("record"):
            record["state"] = base64.b64encode(record["state"]).decode()
        states: list[StreamState] = self._exchange.share(message)
        for state in states:
            if record := state.get("record"):
                record["state"] = base64.b64decode(record["state"])
        return states
