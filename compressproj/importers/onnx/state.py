"""Resolves what a file carries from step to step.

A state becomes that of a recurrent layer, or a *delay line*: some earlier steps of a tensor that
does not itself depend on it. `raising.py` refuses any other cycle.
"""

from typing import Any

import numpy as np

from compressproj.importers.onnx import cells, convolutions, recurrent
from compressproj.importers.onnx.trace import Call, Ids, Refusal, Trace
from compressproj.layers.frames import Windows
from compressproj.program.windows import Sliding

_LONGEST_DELAY = 2**12


def resolve(trace: Trace) -> None:
    """Changes each call whose layer can carry its state by itself."""
    for call in dict.fromkeys(source.call for source in list(trace.sources) if source.call):
        if call.make is recurrent.recurrent:
            _own_state(trace, call)
        elif call.make is convolutions.convolution:
            _causal(trace, call)
    cells.recognise(trace)


def settled(trace: Trace, ids: Ids, known: dict[bytes, Ids]) -> Ids:
    """`ids`, in which any of a state are those of a delay line. `known` has the lines so far."""
    states = [source for source in trace.owners(ids) if source.next is not None]
    if not states:
        return ids
    origins, delays = _origins(trace, ids)
    is_delayed = (delays > 0) & (origins > 0)
    if not is_delayed.any():
        return origins
    wanted, places = np.unique(origins[is_delayed], return_inverse=True)
    depth, trace.name = int(delays.max()), states[0].name
    if (key := np.append(wanted, depth).tobytes()) not in known:
        shape, dtype = (depth + 1, len(wanted)), trace.owners(wanted)[0].dtype
        sliding = Sliding(depth + 1, before=depth)
        known[key] = trace.add(
            history, [wanted], shape, dtype, states[0].clock, sliding=sliding
        ).ids
    origins[is_delayed] = known[key][depth - delays[is_delayed], places]
    return origins


def history(new: Any, x: Any, sliding: Sliding) -> Any:
    return new(Windows, sliding)(x)


def _origins(trace: Trace, ids: Ids) -> tuple[Ids, np.ndarray]:
    """For each id, one that is no state's, and how many steps ago that had its value."""
    delays = np.zeros(ids.shape, int)
    for _ in range(_LONGEST_DELAY):
        earlier, is_state = trace.of_states(ids, "next")
        if trace.of_states(ids, "initial")[0][is_state].any():
            raise Refusal("a loop delays a value that does not begin at 0")
        if not is_state.any():
            return np.array(ids), delays
        # A state that is only handed on stays 0.
        ids, delays = np.where(is_state & (earlier == ids), 0, earlier), delays + is_state
    raise Refusal(f"a state goes round in a circle, or is delayed by over {_LONGEST_DELAY:,} steps")


def _own_state(trace: Trace, call: Call) -> None:
    """A recurrent node that starts from what it ended with a step before runs over time."""
    (x, *state), (y, *c), cell = call.inputs, call.results, call.options["cell"]
    if call.options["over_time"] or not state or len(cell.weights) > 3:
        return
    final = [y.ids[..., -1, :], *(each.ids for each in c)]
    after = [trace.of_states(ids, "next") for ids in state]
    if len(final) != len(state) or not all(
        own.all() and np.array_equal(ids, made)
        for (ids, own), made in zip(after, final, strict=True)
    ):
        return
    count = x.shape[-2]
    call.options |= {"over_time": True, "gives_c": False, "count": count}
    cells.carry(trace, call, x if count > 1 else x[..., 0, :], state, c)


def _causal(trace: Trace, call: Call) -> None:
    """A convolution whose taps along one axis are the last steps of a tensor runs over time."""
    (ids,), slidings = call.inputs, call.options["slidings"]
    if not any(source.next is not None and source.initial is None for source in trace.owners(ids)):
        return
    origins, delays = _origins(trace, ids)
    for axis, s in enumerate(slidings[1:] if slidings[0] == Sliding() else ()):
        reach = ids.shape[axis] - 1
        own, ago = (np.moveaxis(each, axis, -1) for each in (origins, delays))
        is_line = (own == own[..., -1:]).all() and (
            (ago == np.arange(reach, -1, -1)) | (own == 0)
        ).all()
        if is_line and reach == (s.taps - 1) * s.dilation and not s.before + s.after:
            others = [each for place, each in enumerate(slidings[1:]) if place != axis]
            call.inputs = [own[..., -1]]
            call.options["slidings"] = [Sliding(s.taps, s.dilation, before=reach), *others]
            call.options["kernel"] = np.moveaxis(call.options["kernel"][0], axis, 0)
            return
