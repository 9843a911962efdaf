"""A method's state between steps, attached to parameters rather than to positions in a flat vector."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from minmax.adapters.optimizers import SNAPSHOT_KEY
from minmax.adapters.players import ModelPlayer
from minmax.methods.base import Method, State

GROUPS = ("memory_x", "memory_y", "carry")  # the fields of `State` that hold the method's tensors
LAYOUT_KEYS = {"x": "parameters_x", "y": "parameters_y"}
Players = Mapping[str, ModelPlayer]


class _Layout(NamedTuple):
    """The parameters of one flat vector."""

    parameters: list[Tensor]
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def from_parameters(cls, parameters: list[Tensor], like: Tensor) -> "_Layout":
        return cls(parameters, [tuple(w.shape) for w in parameters], like.dtype, like.device)

    def is_same(self, other: "_Layout") -> bool:
        return list(map(id, self.parameters)) == list(map(id, other.parameters)) and self[1:] == other[1:]

    def read_values(self) -> Tensor:
        return torch.cat([w.detach().reshape(-1) for w in self.parameters]).to(self.dtype)


def _get_layouts(players: Players) -> dict[str, _Layout]:
    return {name: _Layout.from_parameters(player.tensors, player.start) for name, player in players.items()}


def _flatten_state(state: State) -> dict[str, Tensor]:
    return {f"{group}.{name}": tensor for group in GROUPS for name, tensor in getattr(state, group).items()}


def _convert_tensor(tensor: Tensor, initial: Tensor) -> Tensor:
    """Copy `tensor` to the format of `initial`. Scalars keep their dtype: f may be more precise than x."""
    return tensor.to(initial.device, (initial if initial.dim() else tensor).dtype, copy=True)


class OptimizerState:
    """The tensors of `method` and its rules, for the `players` "x" and "y"."""

    def __init__(self, method: Method, players: Players) -> None:
        self._layouts = _get_layouts(players)
        self._tensors = _flatten_state(method.init(players["x"].start, players["y"].start))
        # A parameter that leaves a player keeps its state for as long as it exists, since it may return.
        self._removed = {name: WeakIdKeyDictionary() for name in players}

    def list_parameters(self) -> list[Tensor]:
        """Return the parameters that have state."""
        return self._layouts["x"].parameters + self._layouts["y"].parameters

    def create_state(self, x: Tensor, y: Tensor, t: Tensor) -> State:
        """Return the method's state at the flat vectors `x` and `y` and iteration `t`."""
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in GROUPS}
        for key, tensor in self._tensors.items():
            group, _, name = key.partition(".")
            groups[group][name] = tensor
        return State(x, y, **groups, t=t)

    def store_state(self, state: State) -> None:
        """Store the tensors that a step returned."""
        self._tensors = {k: v for k, v in _flatten_state(state).items() if not k.endswith(f".{SNAPSHOT_KEY}")}

    def align_parameters(self, method: Method, players: Players) -> None:
        """Rearrange the state for the current parameters of `players`. New ones get the initial state."""
        layouts = _get_layouts(players)
        changed = [name for name in layouts if not layouts[name].is_same(self._layouts[name])]
        if not changed:
            return
        point = {name: player.start for name, player in players.items()}
        initial = _flatten_state(method.init(point["x"], point["y"]))
        keys = {name: _find_player_keys(method, point, name, initial) for name in changed}
        tensors = self._tensors | {key: _convert_tensor(self._tensors[key], initial[key]) for key in initial}
        for name in changed:
            tensors |= self._rearrange_state(name, layouts[name], {key: initial[key] for key in keys[name]})
        self._layouts, self._tensors = layouts, tensors

    def _rearrange_state(self, name: str, layout: _Layout, initial: dict[str, Tensor]) -> dict[str, Tensor]:
        previous, removed = self._layouts[name], self._removed[name]
        states = _split_state({key: self._tensors[key] for key in initial}, previous, initial)
        saved = dict(zip(previous.parameters, zip(previous.shapes, states, strict=True), strict=True))
        states = _split_state(initial, layout, initial)
        for index, parameter in enumerate(layout.parameters):
            shape, state = saved.pop(parameter, None) or removed.pop(parameter, (None, {}))
            if shape == layout.shapes[index]:
                states[index] = state
        for parameter, (shape, state) in saved.items():
            removed[parameter] = shape, {key: tensor.clone() for key, tensor in state.items()}
        tensors = {key: torch.cat([state[key].to(initial[key]) for state in states]) for key in initial}
        for key, tensor in tensors.items():
            if not initial[key].dim() and (tensor == tensor[0]).all():
                tensors[key] = tensor[0]
        return tensors

    def state_dict(self, players: Players) -> dict[str, Any]:
        """Return copies of the tensors, and the shape of each named parameter (None if it has no state)."""
        state: dict[str, Any] = {key: tensor.clone() for key, tensor in self._tensors.items()}
        for name, player in players.items():
            shapes = dict(zip(player.tensors, map(list, player.shapes), strict=True))
            state[LAYOUT_KEYS[name]] = {path: shapes.get(w) for w, path in player.names.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any], method: Method, players: Players) -> None:
        """Load the result of `state_dict`, or raise a ValueError and change nothing."""
        if different := sorted((state.keys() - LAYOUT_KEYS.values()) ^ self._tensors.keys()):
            raise ValueError(f"state does not match the update rule in the keys {', '.join(different)}")
        layouts = {name: _match_parameters(state, player) for name, player in players.items()}
        initial = _flatten_state(method.init(layouts["x"].read_values(), layouts["y"].read_values()))
        for key, tensor in initial.items():
            shapes = [tuple(tensor.shape)]
            if not tensor.dim():  # a rule's scalar may have one element per parameter
                shapes += [(len(layouts[p].shapes),) for p in layouts if key.startswith(f"memory_{p}.")]
            if state[key].shape not in shapes:
                size = state[key].numel()
                raise ValueError(f"state[{key!r}] has {size} elements, expected {tensor.numel()}")
        self._tensors = {key: _convert_tensor(state[key], tensor) for key, tensor in initial.items()}
        self._layouts = layouts
        self._removed = {name: WeakIdKeyDictionary() for name in players}


def _find_player_keys(
    method: Method, point: dict[str, Tensor], name: str, initial: dict[str, Tensor]
) -> list[str]:
    """Return the keys of one player's state: its rule's, and those of `carry` that grow with it."""
    longer = point | {name: torch.cat([point[name], point[name][:1]])}
    resized = _flatten_state(method.init(longer["x"], longer["y"]))
    keys = [k for k in initial if k.startswith(f"memory_{name}.") or resized[k].shape != initial[k].shape]
    for key in keys:
        if initial[key].shape not in ((), point[name].shape):
            raise ValueError(
                f"the trainable parameters of {name} have changed, and {key} does not have one element per "
                "weight, so it cannot be rearranged: create a new Trainer"
            )
    return keys


def _split_state(
    tensors: dict[str, Tensor], layout: _Layout, initial: dict[str, Tensor]
) -> list[dict[str, Tensor]]:
    """Return each parameter's part of `tensors`. What is a scalar in `initial` gives one element each."""
    count, sizes = len(layout.shapes), [math.prod(shape) for shape in layout.shapes]
    parts = {
        key: tensor.split(sizes) if initial[key].dim() else tensor.expand(count).split(1)
        for key, tensor in tensors.items()
    }
    return [{key: parts[key][index] for key in parts} for index in range(count)]


def _match_parameters(state: Mapping[str, Any], player: ModelPlayer) -> _Layout:
    """Return the parameters of `player` that a saved state belongs to, in the order of its flat vectors."""
    key = LAYOUT_KEYS[player.name]
    if key not in state:  # version 0.2.0 saved no names
        return _Layout.from_parameters(player.tensors, player.start)
    saved = state[key]
    parameters = {path: w for w, path in player.names.items()}
    if saved.keys().isdisjoint(parameters) and len(saved) == len(parameters):
        parameters = dict(zip(saved, parameters.values(), strict=True))  # the player is in another wrapper
    if different := sorted(saved.keys() ^ parameters.keys()):
        raise ValueError(f"state[{key!r}] and {player.name} differ in the parameter names {different}")
    for path, shape in saved.items():
        expected = list(parameters[path].shape)
        if shape is not None and list(shape) != expected:
            raise ValueError(f"state[{key!r}][{path!r}] is the shape {shape}, expected {expected}")
    trained = [parameters[path] for path in saved if saved[path] is not None]
    return _Layout.from_parameters(trained, player.start)
