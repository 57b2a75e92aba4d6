// compressproj.h for Python. These classes take arrays that already fit their ports. The classes of
// compressproj_runtime derive from them, and convert and nest everything else.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "compressproj.h"

namespace py = pybind11;

namespace {

constexpr std::size_t kLargestKeptScratch = std::size_t{64} << 20;

// A quick call keeps the interpreter's lock, since no other thread would wake up in time to use it.
constexpr std::chrono::microseconds kQuick{4};

// A name from a damaged file need not be UTF-8.
py::str Text(const char* text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

void Check(cprt_result result) {
  if (result == CPRT_OK) return;
  py::set_error(result == CPRT_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError,
                Text(cprt_last_error()));
  throw py::error_already_set();
}

template <typename F>
cprt_result WithoutLock(const F& f) {
  const py::gil_scoped_release released;
  return f();
}

py::dtype TypeOf(const cprt_port& port) {
  if (port.type == CPRT_FLOAT32) return py::dtype::of<float>();
  return port.type == CPRT_INT32 ? py::dtype::of<std::int32_t>() : py::dtype::of<bool>();
}

struct Port : cprt_port {
  explicit Port(const cprt_port& port) : cprt_port(port), dtype(TypeOf(port)) {}

  py::dtype dtype;
};

using Ports = std::vector<Port>;

// Whether the C library can read the object as it is.
bool Fits(py::handle object, const Port& port) {
  if (!py::isinstance<py::array>(object)) return false;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::ssize_t leading = 1 + port.is_sequence;
  const bool aligned = reinterpret_cast<std::uintptr_t>(array.data()) % 4 == 0;
  // An array that has been pickled has an equal type, but not the same object.
  const bool typed = array.dtype().is(port.dtype) || array.dtype().equal(port.dtype);
  return typed && (array.flags() & py::array::c_style) && (aligned || port.type == CPRT_BOOL) &&
         array.ndim() == leading + py::ssize_t(port.rank) &&
         std::equal(port.shape, port.shape + port.rank, array.shape() + leading,
                    [](py::ssize_t ours, py::ssize_t theirs) { return ours == theirs; });
}

// This calls NumPy as py::array does, but without the vectors that that would allocate.
py::array NewArray(const Port& port, std::size_t batch, std::size_t steps) {
  Py_intptr_t shape[2 + CPRT_MOST_AXES] = {Py_intptr_t(batch), Py_intptr_t(steps)};
  const int rank = std::copy_n(port.shape, port.rank, shape + 1 + port.is_sequence) - shape;
  const auto& numpy = py::detail::npy_api::get();
  PyObject* array = numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, port.dtype.inc_ref().ptr(),
                                                rank, shape, nullptr, nullptr, 0, nullptr);
  if (!array) throw py::error_already_set();
  return py::reinterpret_steal<py::array>(array);
}

// The arrays of one call, in the order of the ports.
struct Inputs {
  Inputs(const py::list& arrays, const Ports& ports) {
    if (arrays.size() != ports.size()) throw py::value_error("Give one array for each input.");
    for (const Port& port : ports) {
      const py::object item = arrays[data.size()];
      if (!Fits(item, port)) throw py::value_error("An array does not fit its input.");
      const auto array = item.cast<py::array>();
      if (data.empty()) batch = array.shape(0);
      if (py::ssize_t(batch) != array.shape(0)) {
        throw py::value_error("The inputs must have one batch size, got " + std::to_string(batch) +
                              " and " + std::to_string(array.shape(0)) + ".");
      }
      data.push_back(array.data());
      steps.push_back(port.is_sequence ? array.shape(1) : 1);
    }
  }

  std::size_t batch = 0;
  std::vector<const void*> data;
  std::vector<std::size_t> steps;
};

struct Outputs {
  Outputs(const Ports& ports, std::size_t batch, const std::vector<std::size_t>& steps) {
    for (const Port& port : ports) {
      py::array array = NewArray(port, batch, steps[data.size()]);
      data.push_back(array.mutable_data());
      arrays.append(array);
    }
  }

  py::list arrays;
  std::vector<void*> data;
};

py::list Describe(const Ports& ports) {
  py::list described;
  for (const Port& port : ports) {
    py::list shape;
    for (std::size_t axis = 0; axis < port.rank; ++axis) shape.append(port.shape[axis]);
    described.append(py::make_tuple(Text(port.name), port.dtype, port.is_sequence != 0,
                                    port.declared_steps, py::tuple(shape)));
  }
  return described;
}

class Model {
 public:
  explicit Model(const py::bytes& content) {
    const std::string_view bytes = content;
    cprt_model* loaded;
    Check(WithoutLock([&] { return cprt_load_memory(bytes.data(), bytes.size(), &loaded); }));
    handle.reset(loaded, cprt_model_free);
    while (auto* port = cprt_input(loaded, inputs.size())) inputs.emplace_back(*port);
    while (auto* port = cprt_output(loaded, outputs.size())) outputs.emplace_back(*port);
  }

  // A copy shares the loaded model, and has no scratch.
  Model(const Model& other) : handle(other.handle), inputs(other.inputs), outputs(other.outputs) {}

  // Returns the outputs, and if `timed` the seconds of each operation.
  py::tuple Run(const py::list& arrays, std::size_t threads, bool timed) {
    const Inputs x(arrays, inputs);
    const cprt_sizes sizes{x.batch, x.steps.data(), threads};
    std::vector<std::size_t> steps(outputs.size());
    std::size_t bytes;
    Check(cprt_measure(handle.get(), &sizes, steps.data(), &bytes));
    const Outputs y(outputs, x.batch, steps);
    py::array_t<double> seconds(timed ? cprt_operation_count(handle.get()) : 0);
    double* const times = timed ? seconds.mutable_data() : nullptr;

    // Fresh memory is slow to touch, so the last call's is used again unless another thread has it.
    py::object scratch = std::move(spare_scratch_);
    if (!scratch || py::len(scratch) < bytes) scratch = py::array_t<char>(bytes);
    void* const memory = scratch.cast<py::array>().mutable_data();
    Check(WithoutLock([&] {
      return cprt_run_timed(handle.get(), &sizes, x.data.data(), y.data.data(), memory, bytes,
                            times);
    }));
    if (bytes <= kLargestKeptScratch) spare_scratch_ = scratch;
    return py::make_tuple(y.arrays, seconds);
  }

  py::list Operations() const {
    py::list described;
    while (auto* operation = cprt_operation(handle.get(), described.size())) {
      described.append(py::make_tuple(Text(operation->name), operation->kind, operation->bytes));
    }
    return described;
  }

  std::shared_ptr<cprt_model> handle;
  Ports inputs, outputs;

 private:
  py::object spare_scratch_;
};

class Stream {
 public:
  // A `plain` model has one input and one output, and neither is in a list or a dict.
  Stream(const Model& model, std::size_t batch, std::size_t threads, bool plain)
      : model_(model), batch_(batch), plain_(plain) {
    cprt_stream* made;
    Check(cprt_stream_create(model.handle.get(), batch, threads, &made));
    handle_.reset(made);
  }

  // This is all that a usual call runs. Any other goes to the subclass's method `_convert_and_run`.
  static py::object Call(Stream& stream, py::handle x) {
    const Port& port = stream.model_.inputs[0];
    if (!stream.plain_ || !Fits(x, port)) return py::cast(&stream).attr("_convert_and_run")(x);
    const auto array = py::reinterpret_borrow<py::array>(x);
    const std::size_t steps = port.is_sequence ? array.shape(1) : 1;
    stream.CheckBatch(array.shape(0));
    py::array y = NewArray(stream.model_.outputs[0], stream.batch_, stream.OutputSteps(0, steps));
    const void* const input = array.data();
    void* const output = y.mutable_data();
    stream.Advance(steps, &input, &output);
    return y;
  }

  py::list Run(const py::list& arrays) {
    const Inputs x(arrays, model_.inputs);
    CheckBatch(x.batch);
    std::vector<std::size_t> lengths;
    for (std::size_t i = 0; i < x.steps.size(); ++i) {
      if (model_.inputs[i].is_sequence) lengths.push_back(x.steps[i]);
    }
    const std::size_t steps = lengths.empty() ? 1 : lengths[0];
    for (const std::size_t other : lengths) {
      if (other == steps) continue;
      throw py::value_error("A stream needs as many steps of each input, got " +
                            std::to_string(steps) + " and " + std::to_string(other) + ".");
    }
    std::vector<std::size_t> made;
    while (made.size() < model_.outputs.size()) made.push_back(OutputSteps(made.size(), steps));
    const Outputs y(model_.outputs, batch_, made);
    Advance(steps, x.data.data(), y.data.data());
    return y.arrays;
  }

  void Reset() { Check(cprt_stream_reset(Settled())); }
  void ResetRow(std::size_t row) { Check(cprt_stream_reset_row(Settled(), row)); }

  // The array is a copy, but what is written into it reaches the stream until that next changes.
  py::array ReadState() {
    TakeEdits();
    const auto unused = [](const Loan& loan) { return loan.array.ref_count() == 1; };
    loans_.erase(std::remove_if(loans_.begin(), loans_.end(), unused), loans_.end());
    const std::vector<float> state = State();
    py::array_t<float> array({batch_, state.size() / batch_}, state.data());
    loans_.push_back({array, state});
    return array;
  }

  void WriteState(const py::array_t<float, py::array::c_style>& state) {
    Check(cprt_stream_write_state(Settled(), state.data(), state.size()));
  }

 private:
  // An array that ReadState has given out, and what it held when the stream last looked.
  struct Loan {
    py::array array;
    std::vector<float> seen;
  };

  std::size_t OutputSteps(std::size_t index, std::size_t steps) const {
    return cprt_stream_output_steps(model_.handle.get(), index, steps);
  }

  std::vector<float> State() const {
    std::vector<float> state(batch_ * cprt_state_size(model_.handle.get()));
    Check(cprt_stream_read_state(Idle(), state.data(), state.size()));
    return state;
  }

  void TakeEdits() {
    for (auto& [array, seen] : loans_) {
      if (std::size_t(array.nbytes()) != seen.size() * sizeof(float)) continue;  // It was resized.
      const auto* const now = static_cast<const float*>(array.data());
      std::vector<float> state = State();
      for (std::size_t i = 0; i < state.size(); ++i) {
        if (std::memcmp(&now[i], &seen[i], sizeof(float)) != 0) state[i] = seen[i] = now[i];
      }
      Check(cprt_stream_write_state(Idle(), state.data(), state.size()));
    }
  }

  // The stream, about to change. The arrays given out so far are plain copies from here on.
  cprt_stream* Settled() {
    TakeEdits();
    loans_.clear();
    return Idle();
  }

  void CheckBatch(std::size_t given) const {
    if (given == batch_) return;
    throw py::value_error("The stream has a batch of " + std::to_string(batch_) + ", got " +
                          std::to_string(given) + "; make one with model.stream(batch=...).");
  }

  // The interpreter's lock guards `running_`.
  cprt_stream* Idle() const {
    if (!running_) return handle_.get();
    throw std::runtime_error("Another thread is running this stream; give each thread its own.");
  }

  void Advance(std::size_t steps, const void* const* inputs, void* const* outputs) {
    cprt_stream* const stream = Settled();
    if (steps <= quick_steps_) return Check(cprt_stream_run(stream, steps, inputs, outputs));
    running_ = true;
    const auto result = WithoutLock([&] {
      const auto start = std::chrono::steady_clock::now();
      const auto ran = cprt_stream_run(stream, steps, inputs, outputs);
      if (ran == CPRT_OK && std::chrono::steady_clock::now() - start < kQuick) quick_steps_ = steps;
      return ran;
    });
    running_ = false;
    Check(result);
  }

  const Model model_;
  const std::size_t batch_;
  const bool plain_;
  bool running_ = false;
  std::size_t quick_steps_ = 0;  // A call of so many steps has been quick.
  std::vector<Loan> loans_;
  std::unique_ptr<cprt_stream, void (*)(cprt_stream*)> handle_{nullptr, cprt_stream_free};
};

// Stands in the slot for calls of the type itself. A method `__call__` would take twice as long.
PyObject* CallStream(PyObject* self, PyObject* arguments, PyObject* named) {
  try {
    if (PyTuple_GET_SIZE(arguments) != 1 || (named && PyDict_GET_SIZE(named) > 0)) {
      throw py::type_error(
          "A stream takes one argument, as the model does: put several inputs in a list.");
    }
    // Only a Stream gets here. A cast would look its type up in two tables, on every call.
    const auto held = reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder();
    if (!held.holder_constructed()) throw py::type_error("The stream's __init__ was not called.");
    return Stream::Call(*held.value_ptr<Stream>(), PyTuple_GET_ITEM(arguments, 0)).release().ptr();
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Model>(module, "Model")
      .def(py::init<const py::bytes&>())
      .def("run", &Model::Run)
      .def("inputs", [](const Model& model) { return Describe(model.inputs); })
      .def("outputs", [](const Model& model) { return Describe(model.outputs); })
      .def("operations", &Model::Operations)
      .def("nesting", [](const Model& model) { return Text(cprt_nesting(model.handle.get())); })
      .def("state_size", [](const Model& model) { return cprt_state_size(model.handle.get()); })
      .def("step_multiple",
           [](const Model& model) { return cprt_step_multiple(model.handle.get()); })
      .def("int8_instruction_set",
           [](const Model& model) { return cprt_int8_instruction_set(model.handle.get()); })
      .def("instruction_set",
           [](const Model& model) { return cprt_instruction_set(model.handle.get()); });
  const py::custom_type_setup callable(
      [](PyHeapTypeObject* type) { type->ht_type.tp_call = CallStream; });
  py::class_<Stream>(module, "Stream", callable)
      .def(py::init<const Model&, std::size_t, std::size_t, bool>())
      .def("_reset", &Stream::Reset)
      .def("_reset_row", &Stream::ResetRow)
      .def("_run", &Stream::Run)
      .def("_read_state", &Stream::ReadState)
      .def("_write_state", &Stream::WriteState);
}
