"""Small ONNX files, written in ONNX's own text syntax, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def written(folder, text, opset=18, **weights):
    """A tuple among the `weights` is the shape of random ones, and a list holds whole numbers."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.normal(0, 0.4, given) if isinstance(given, tuple) else np.asarray(given)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def answer(path, x):
    """The first output, for one example at a time."""
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: each[None]})[0] for each in x])


def stepped(path, x, **constants):
    """The first output of a file that is one step. Its later outputs feed its later inputs."""
    session = onnxruntime.InferenceSession(path)
    first, *others = (port for port in session.get_inputs() if port.name not in constants)

    def steps(sequence):
        state = [np.zeros([n if isinstance(n, int) else 1 for n in p.shape], "f") for p in others]
        for frame in sequence:
            feed = {port.name: each for port, each in zip(others, state, strict=True)}
            y, *state = session.run(None, {first.name: frame[None], **feed, **constants})
            yield y[0]

    return np.array([list(steps(sequence)) for sequence in x])


def kinds(model):
    """The classes of the layers that have weights."""
    return [type(layer).__name__ for layer in model.layers if layer.weights]
