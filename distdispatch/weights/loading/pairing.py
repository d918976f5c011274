"""Turns the match of one source with a target into a candidate value for each variable."""

import dataclasses
import functools
import re
from collections.abc import Callable

import numpy as np

from distdispatch.text import listing
from distdispatch.weights.adapters import keras_lora, peft
from distdispatch.weights.conflicts import Candidate
from distdispatch.weights.layer_names import did_you_mean
from distdispatch.weights.loading import channel_order
from distdispatch.weights.loading.target import Target
from distdispatch.weights.matching import hints, matchers
from distdispatch.weights.matching.match import Conversion, Model, NothingMatchesError
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Reader, Tensor, as_array

_KERAS_2_METRIC = re.compile(r"(^|/)keras_api/metrics/")


class Pairing:
    """What one source has for a target.

    Args:
        selection: The source.
        target: What is loaded into.
        fold: Whether to fold LoRA adapters in even where the target has its own.

    Attributes:
        candidates: The value for each of the target's variables that the source fills.
        inputs: The source's tensors that each of those values is made from.
        misfits: Why a candidate cannot be taken, by variable.

    Raises:
        NothingMatchesError: The source fills no variable.
        ValueError: Its names are ambiguous, its layout is unknown, or its adapters have no place.
    """

    def __init__(self, selection: Selection, target: Target, fold: bool) -> None:
        self.selection, self._target = selection, target
        self.candidates: dict[Tensor, Candidate] = {}
        self.inputs: dict[Tensor, tuple[Tensor, ...]] = {}
        self.misfits: dict[Tensor, str] = {}
        adapters = keras_lora.find(selection.chosen)
        self.match = matchers.match(self._source_model(adapters), target)
        for tensor, variable in self.match.pairs.items():
            if tensor in selection.chosen:
                self._add(variable, tensor)
        if self.match.conversions:
            orders = channel_order.of(target)
            for conversion in self.match.conversions.values():
                self._add_converted(channel_order.applied(conversion, orders, selection))
        self._require_places_for_factors(fold)
        self._require_a_match()
        self._require_layout()
        self._place_adapters(adapters, fold)
        self._rescale_adapters()

    @property
    def used(self) -> set[Tensor]:
        """The source's tensors that have a variable. One that layers share is stored twice."""
        return {*self.match.pairs, *(tensor for some in self.inputs.values() for tensor in some)}

    def _source_model(self, adapters: dict[Tensor, keras_lora.Adapter]) -> Model:
        """Factors follow their kernels into a Keras model, so they take no part in the match."""
        is_model = self._target.keras_model is not None
        factors = {factor for adapter in adapters.values() for factor in adapter if is_model}
        weights = [t for t in self.selection.tensors if not is_state(t) and t not in factors]
        return Model.of(self.selection, weights)

    def _add(self, variable: Tensor, tensor: Tensor) -> None:
        self.inputs[variable] = (tensor,)
        self.candidates[variable] = Candidate(
            self.selection,
            tensor,
            self.selection.reader(tensor),
            by_structure=tensor in self.match.by_structure,
            is_inherited=self.selection.is_inherited(tensor),
        )
        if tensor in self.match.misfits:
            self.misfits[variable] = self.match.misfits[tensor]

    def _add_converted(self, conversion: Conversion) -> None:
        variable, inputs, convert = conversion
        # Arrays without data give the shape of the result before anything is read.
        shape = convert(*(np.broadcast_to(False, tensor.shape) for tensor in inputs)).shape
        self.inputs[variable] = inputs
        self.candidates[variable] = Candidate(
            self.selection,
            dataclasses.replace(inputs[0], shape=shape),
            functools.partial(_converted, convert, list(map(self.selection.reader, inputs))),
            is_inherited=all(map(self.selection.is_inherited, inputs)),
        )
        if shape != variable.shape:
            self.misfits[variable] = (
                f"{inputs[0].name!r} has the shape {inputs[0].shape}, which in Keras's layout is "
                f"{shape}, and the variable's is {variable.shape}"
            )

    def _require_places_for_factors(self, fold: bool) -> None:
        """A PEFT adapter without a base can only go into the target's own adapters."""
        if fold:
            peft.require_base(self.selection)
        factors = peft.unfolded_factors(self.selection)
        placed = {t for v, some in self.inputs.items() if v not in self.misfits for t in some}
        if left := [factor.name for factor in factors if factor not in placed]:
            error = NothingMatchesError if len(left) == len(factors) else ValueError
            raise error(
                f"{self.selection.label} is a PEFT adapter. No source is its base, and the target "
                f"has no LoRA variables that fit {listing(left, 2)}, so nothing was loaded. "
                f"{peft.ADD_THE_BASE}, or enable LoRA of the same rank on those layers."
            )

    def _require_a_match(self) -> None:
        if any(not candidate.is_inherited for candidate in self.candidates.values()):
            return
        selection = self.selection
        names = [t.layer_name or t.name for t in selection.chosen if not selection.is_inherited(t)]
        if self.match.other_names and not selection.source.rename:
            option = hints.rename_option(self.match.other_names, self.match.source)
            advice = f"If they are the target's layers under other names, say so with {option}."
        else:
            known = [variable.name for variable in self._target.tensors]
            close = did_you_mean(names[0], known) if names else ""
            advice = f"Rename them. {close or f'The target has {listing(known)}.'}"
        raise NothingMatchesError(
            f"Nothing in {selection.label} matches a variable of the target, so nothing was "
            f"loaded. It holds {listing(names)}. {selection.layout_hint() or advice}"
        )

    def _require_layout(self) -> None:
        """A square kernel would load untransposed, with no sign of it."""
        hint = self.selection.layout_hint()
        for variable, (tensor, *_) in self.inputs.items() if hint else ():
            is_kernel = len(variable.shape) > 1 and not variable.name.endswith(
                ("weight", "embeddings")
            )
            if is_kernel and not self.selection.is_reordered(tensor):
                raise ValueError(
                    f"Nothing was loaded. {hint} If {variable.name!r} and the other kernels are "
                    'already in Keras\'s order, give layout="keras".'
                )

    def _place_adapters(self, adapters: dict[Tensor, keras_lora.Adapter], fold: bool) -> None:
        """Gives Keras's adapters to the target's where the rank agrees, and folds in the rest."""
        for variable, candidate in list(self.candidates.items()):
            ours, theirs = adapters.get(candidate.tensor), self._target.adapters.get(variable)
            if ours and theirs and not fold and ours.a.shape == theirs.a.shape:
                self._add(theirs.a, ours.a)
                self._add(theirs.b, ours.b)
            elif ours:
                read = keras_lora.folded(candidate.tensor, ours, self.selection)
                self.candidates[variable] = candidate._replace(read=read)
                self.inputs[variable] += ours
                for factor in theirs or ():
                    self.candidates.pop(factor, None)

    def _rescale_adapters(self) -> None:
        """Keeps an adapter's product the same where the target has another alpha."""
        for _, b in self._target.adapters.values():
            if b in self.candidates and (scale := self._target.lora_scales.get(b)):
                stored = keras_lora.scale_of(self.inputs[b][0], self.selection)
                if stored is not None and stored != scale:
                    read = functools.partial(_scaled, self.candidates[b].read, stored / scale)
                    self.candidates[b] = self.candidates[b]._replace(read=read)


def is_state(tensor: Tensor) -> bool:
    """Whether it is something that Keras stores beside weights, and does not list among them."""
    is_seed = tensor.route and tensor.place and tensor.place.variable == "seed_generator_state"
    return bool(tensor.is_optimizer or is_seed or _KERAS_2_METRIC.search(tensor.route or ""))


def _converted(convert: Callable[..., np.ndarray], reads: list[Reader]) -> np.ndarray:
    return convert(*(as_array(read()) for read in reads))


def _scaled(read: Reader, factor: float) -> np.ndarray:
    array = as_array(read()).astype(np.float32)  # Keras keeps its factors in float32.
    return array * np.float32(factor)
