"""Seeded PyTorch modules, and their ONNX files from both exporters."""

import random
import warnings

import torch
from torch import nn
from torch.nn import functional

WIDTH = 8


class Call(nn.Module):
    """`function(x, *modules)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def channels_first(*modules):
    return Call(lambda x, f: f(x.transpose(1, 2)).transpose(1, 2), nn.Sequential(*modules))


def on_grid(*modules):
    """The modules get `[batch, 2, steps, 4]`."""

    def call(x, f, last):
        return last(f(x.unflatten(2, (2, 4)).transpose(1, 2)).transpose(1, 2).flatten(2))

    return Call(call, nn.Sequential(*modules), nn.LazyLinear(WIDTH))


def recurrent(draw):
    """With a learned initial state, or one from the input, or none."""
    kind, depth, both = (
        draw.choice([nn.LSTM, nn.GRU, nn.RNN]),
        draw.randint(1, 2),
        draw.random() < 0.4,
    )
    layer = kind(WIDTH, WIDTH // (1 + both), depth, batch_first=True, bidirectional=both)
    start = draw.choice(["none", "learned", "computed"])
    learned = torch.randn(2, depth * (1 + both), 1, layer.hidden_size)

    def call(x, f):
        state = learned.expand(-1, -1, x.shape[0], -1)
        state = state * x[:, 0, : f.hidden_size] if start == "computed" else state.contiguous()
        y, final = (
            f(x) if start == "none" else f(x, (state[0], state[1]) if kind is nn.LSTM else state[0])
        )
        return y + (final[1] if kind is nn.LSTM else final)[-1, :, None].repeat(1, 1, 1 + both)

    return Call(call, layer)


def convolution(draw):
    taps, stride = draw.randint(1, 4), draw.randint(1, 2)
    options = {"groups": draw.choice([1, 2, WIDTH]), "dilation": draw.randint(1, 2)}
    mode = draw.choice(["zeros", "zeros", "reflect", "replicate"])
    return channels_first(
        nn.Conv1d(WIDTH, WIDTH, taps, stride, draw.randint(0, 2), padding_mode=mode, **options)
    )


def transposed(draw):
    taps, stride = draw.randint(2, 5), draw.randint(1, 3)
    options = draw.randint(0, 1), draw.randrange(stride), draw.choice([1, 1, 2, WIDTH])
    return channels_first(
        nn.ConvTranspose1d(WIDTH, WIDTH, taps, stride, *options, dilation=draw.choice([1, 1, 2]))
    )


def grid(draw):
    def pair(most):
        return draw.randint(1, most), draw.randint(1, most)

    kinds = [
        lambda: nn.Conv2d(2, 4, pair(3), pair(2), (1, 1), groups=draw.randint(1, 2)),
        lambda: nn.Conv2d(2, 2, (2, 3), 1, (0, 2), pair(2), groups=2),
        lambda: nn.ConvTranspose2d(2, 4, pair(3), pair(2), groups=draw.randint(1, 2)),
        lambda: nn.MaxPool2d((2, 3), pair(2), (0, 1)),
        lambda: nn.AvgPool2d(3, pair(2), 1, count_include_pad=draw.random() < 0.5),
        lambda: nn.Upsample(scale_factor=tuple(map(float, pair(2)))),
        lambda: nn.Sequential(nn.BatchNorm2d(2), nn.PReLU(2), nn.ReflectionPad2d(1)),
    ]
    return on_grid(draw.choice(kinds)())


def along_both_axes(_):
    def call(x, across, over):
        b, t, _ = x.shape
        y = across(x.reshape(b * t, 4, 2))[0].reshape(b, t, 4, 2)
        y = over(y.transpose(1, 2).reshape(b * 4, t, 2))[0]
        return y.reshape(b, 4, t, 2).transpose(1, 2).flatten(2)

    return Call(
        call, nn.GRU(2, 1, batch_first=True, bidirectional=True), nn.LSTM(2, 2, batch_first=True)
    )


def plain(draw):
    kinds = [
        lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
        lambda: Call(
            lambda x, f: x + f(x), nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
        ),
        lambda: nn.RMSNorm(WIDTH) if draw.random() < 0.5 else nn.LayerNorm(WIDTH, bias=False),
        lambda: channels_first(nn.BatchNorm1d(WIDTH), nn.PReLU(draw.choice([1, WIDTH]))),
        lambda: channels_first(nn.GroupNorm(2, WIDTH)),
        lambda: channels_first(nn.InstanceNorm1d(WIDTH, affine=True)),
        lambda: channels_first(nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2, 1)),
        lambda: Call(lambda x: x * x.mean(1, keepdim=True).sigmoid() - x.amax(2, keepdim=True)),
        lambda: Call(lambda x: torch.cat([x[..., 4:], x[..., :4].flip(2)], 2)[:, 1:].softmax(1)),
        lambda: Call(lambda x: functional.pad(x, (0, 0, 2, 0))[:, :-1].clamp(-1, 0.5).cumsum(1)),
        lambda: Call(lambda x: functional.normalize(x, dim=2) + x.std(1, keepdim=True)),
    ]
    activations = [
        nn.GELU,
        lambda: nn.GELU("tanh"),
        nn.SiLU,
        nn.ELU,
        nn.Mish,
        nn.Hardswish,
        nn.Tanh,
    ]
    activations += [nn.LeakyReLU, nn.Softplus, nn.Hardsigmoid, nn.SELU, nn.Identity, nn.ReLU6]
    return nn.Sequential(draw.choice(kinds)(), draw.choice(activations)())


def sequence_model(seed):
    """Takes and gives `[batch, steps, WIDTH]`."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [recurrent, recurrent, convolution, transposed, grid, along_both_axes, plain, plain]
    return shaken(
        nn.Sequential(*(draw.choice(kinds)(draw) for _ in range(3))), torch.ones(2, 40, WIDTH)
    )


def step_model(seed):
    """A module of `(x, *state)` that gives `(y, *state)`, and the shapes of that state."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, shapes, blocks = draw.choice([1, 1, 3]), [], []

    def add(module, call, *own):
        blocks.append((module, call, len(own)))
        shapes.extend(own)

    def cached(f, x, cache):
        both = torch.cat([cache, x.transpose(1, 2)], 2)
        return f(both).transpose(1, 2), both[:, :, count:]

    def looped(f, x, *state):
        y, state = f(x, state if len(state) > 1 else state[0])
        return y, *(state if isinstance(state, tuple) else [state])

    def celled(f, x, *state):
        state = f(x[:, 0], state if len(state) > 1 else state[0])
        state = state if isinstance(state, tuple) else (state,)
        return x + state[0][:, None], *state

    for _ in range(3):
        kind, lstm = draw.choice(["cache", "layer", "cell"]), draw.random() < 0.4
        if kind == "cache":
            taps, dilation, groups = draw.randint(2, 4), draw.randint(1, 3), draw.choice([1, WIDTH])
            layer = nn.Conv1d(WIDTH, WIDTH, taps, dilation=dilation, groups=groups)
            add(layer, cached, (1, WIDTH, (taps - 1) * dilation))
        elif kind == "layer":
            layer = (nn.LSTM if lstm else nn.GRU)(
                WIDTH, WIDTH, draw.randint(1, 2), batch_first=True
            )
            add(layer, looped, *[(layer.num_layers, 1, WIDTH)] * (1 + lstm))
        else:
            cell = nn.LSTMCell if lstm else draw.choice([nn.GRUCell, nn.RNNCell])
            add(cell(WIDTH, WIDTH), celled, *[(1, WIDTH)] * (1 + lstm))

    def call(x, *rest):
        state, after = list(rest[: len(shapes)]), []
        for module, block, fields in blocks:
            x, *own = block(module, x, *(state.pop(0) for _ in range(fields)))
            after += own
        return x, *after

    return Call(call, *(module for module, _, _ in blocks)).eval(), (1, count, WIDTH), shapes


def shaken(model, x):
    """Gives each weight, and each statistic of a normalisation, a value that is not 0 or 1."""
    model.eval()(x)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor += 0.2 * torch.rand(tensor.shape) if tensor.is_floating_point() else 0
    return model


def export(model, inputs, path, dynamo, free=(), **options):
    """`free` has the axes of the first input that stay free."""
    if free and dynamo:
        axes = [dict.fromkeys(free, torch.export.Dim.AUTO), *[None] * (len(inputs) - 1)]
        options["dynamic_shapes"] = (tuple(axes),) if isinstance(model, Call) else axes
    elif free:
        options |= {"input_names": ["x"], "dynamic_axes": {"x": {a: f"axis_{a}" for a in free}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, tuple(inputs), path, dynamo=dynamo, verbose=False, **options)
