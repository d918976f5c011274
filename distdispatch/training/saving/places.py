"""Saves and restores where each source has been read to."""

import base64
import logging
from collections.abc import Mapping
from typing import TypeAlias

from distdispatch.data.stream import ShardedStream, State, Stream
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.text import listing

_logger = logging.getLogger("distdispatch")

Sources: TypeAlias = dict[str, list[State]]  # A state for each shard of each source.


class Places:
    """A stream that entries share is saved once, under the first of them."""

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

    def save(self) -> tuple[Sources, dict[str, bytes]]:
        """Returns the states, and tf.data's own records under the keys that the states give."""
        sources: Sources = {}
        positions: dict[str, bytes] = {}
        for name, stream in self._streams.items():
            places = [stream.save()]
            if isinstance(stream, ShardedStream):
                places = self._from_every_worker(*places[0])
            sources[name] = []
            for state, position in places:
                key = None
                if position is not None:
                    key = str(len(positions))
                    positions[key] = position
                sources[name].append({**state, "position": key})
        return sources, positions

    def restore(self, sources: Sources, positions: Mapping[str, bytes]) -> None:
        for name, stream in self._streams.items():
            places = sources.get(name, [])
            is_sharded = isinstance(stream, ShardedStream)
            worker, workers = self._exchange.replicas.place if is_sharded else (0, 1)
            if len(places) == workers:
                stream.restore(places[worker], positions.get(places[worker]["position"]))
            else:
                _logger.warning(
                    "%s was read in %d shard(s), and is now read in %d, so it starts afresh.",
                    *(stream.label, len(places), workers),
                )

    def report_caveats(self) -> None:
        affected: dict[str, list[str]] = {}
        for name, stream in self._streams.items():
            if caveat := stream.caveat():
                affected.setdefault(caveat, []).append(name)
        for caveat, names in affected.items():
            _logger.warning("The source of %s %s.", listing(names), caveat)

    def _from_every_worker(
        self, state: State, position: bytes | None
    ) -> list[tuple[State, bytes | None]]:
        places = self._exchange.share([state, position and base64.b64encode(position).decode()])
        return [(state, text and base64.b64decode(text)) for state, text in places]
