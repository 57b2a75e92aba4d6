// All that a frozen model computes with, over plain arrays. model/ includes this header alone.
#pragma once

#include <memory>

#include "base/instruction_set.h"
#include "base/matrix.h"
#include "base/product.h"
#include "base/workspace.h"

namespace compressproj {

// A function of one number. docs/model-file.md defines each, with its parameters a and b.
// clang-format off
enum class Unary {
  kLinear, kAffine, kClip, kRelu, kLeakyRelu, kSigmoid, kTanh, kHardSigmoid, kElu, kSilu,
  kHardSilu, kSoftplus, kSoftsign, kMish, kGelu, kTanhGelu, kAbs, kSqrt, kExp, kLog,
  kLog1p, kSin, kCos, kErf, kFloor, kRound, kTruncate, kExpm1, kRamp, kQuickSigmoid, kQuickTanh,
};
constexpr const char* kUnaryNames[] = {
  "linear", "affine", "clip", "relu", "leaky_relu", "sigmoid", "tanh", "hard_sigmoid", "elu", "silu",
  "hard_silu", "softplus", "softsign", "mish", "gelu", "tanh_gelu", "abs", "sqrt", "exp", "log",
  "log1p", "sin", "cos", "erf", "floor", "round", "truncate", "expm1", "ramp",
  "quick_sigmoid", "quick_tanh",
};

// A function of two. A comparison gives 1 or 0, and kKeep gives the left where the right is not 0.
enum class Binary {
  kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kPower, kArctan2,
  kEqual, kNotEqual, kLess, kLessEqual, kKeep, kPrelu,
};
constexpr const char* kBinaryNames[] = {
  "add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "arctan2",
  "equal", "not_equal", "less", "less_equal", "keep", "prelu",
};
// clang-format on

struct Function {
  Unary kind;
  float a, b;
};

// One side of a Binary: an array, or a single number that stands for all its entries.
struct Operand {
  const float* data;
  bool single;
};

// y = (x - mean) / sqrt(variance + epsilon) * gain + bias. If not `centred`, the mean counts as 0.
struct Normalization {
  Size size;
  float epsilon;
  bool centred;
};

// The part of a recurrent step that works unit by unit. `bias` is laid out as in cells/loop.h.
struct Cell {
  Size units;
  Function gate, update, squash;  // Usually a sigmoid, and tanh twice. Only an LSTM squashes c.
  float cap;                      // An LSTM's limit on c. 0 sets no limit.
  const float* bias;
};

// One row of the batch. `inputs` and `recurrent` are the two products, gate after gate. `state` is
// an LSTM's c or a GRU's h, and is updated in place. `output` is described with each step.
struct CellRow {
  const float* inputs;
  float *recurrent, *state, *output;  // A step may write over `recurrent`.
};

using CellStep = void (*)(const Cell&, const CellRow&, Size begin, Size end);

// c[m][j] = Σ a[m * row_stride + k * depth_stride] b[k][j], where `columns` is a multiple of kLine.
struct SmallProduct {
  Size rows, depth, columns;
  Size row_stride, depth_stride;
};

// A part of a selection, which reads the row `source` at `from` and writes the result at `to`. It
// copies `copied` floats. If that is 0, it gives those lanes of one vector that are `taken` the
// floats at their `places`. The `kept` lanes are as the move before it left them, and the rest 0.
struct Move {
  std::int32_t source, from, to, copied;
  std::uint16_t taken, kept;
  std::uint8_t places[kLine];
};

// y[p][c] = bias[c] + Σ x[starts[p][tap] + c] kernel[tap][c], without the starts that are -1.
struct Stencil {
  Size positions, taps, channels;
  const std::int32_t* starts;
  const float *kernel, *bias;  // `bias` may be null.
};

constexpr Size kMostQueries = 6;  // So many queries go through the keys and the values together.

// One head of attention. docs/model-file.md has the equation.
struct Head {
  Size key_size, value_size;
  float scale, cap;
  Size before, after;  // The query at step i sees the keys from i - before to i + after.

  // The tables have an entry for each of `distances`, from the last one down, and then zeros up to
  // a multiple of kLine. `relative_keys` may be null, and is laid out as the keys of a Cache.
  Size distances, last_distance;
  const float *relative_keys, *relative_bias;

  // For a cache of that many slots: each query, its mean, its terms and its scores, and a mask.
  Size ScratchFloats(Size slots) const {
    const Size row = RoundUp(key_size, kLine) + RoundUp(value_size, kLine) +
                     RoundUp(distances, kLine) + slots + kLine;
    return (kMostQueries + 1) * row;
  }
};

// A *cache* holds the keys and the values of one head, with step i in the slot i % slots. The keys
// of kLine steps lie side by side, so that a vector holds the scores of several steps.
struct Cache {
  Size slots, value_stride;  // Both are multiples of kLine.
  float* keys;               // [slots / kLine][key_size][kLine]
  float* values;             // [slots][value_stride]
  float* padded;             // [slots], which is 0 for a real step. It may be null.
};

// Up to kMostQueries steps, from `position` on, of a sequence that has so many `keys`.
struct Queries {
  In rows;
  Size count, position, keys;
};

// One float adds up this many terms within about a millionth. With more, its roundings pile up.
constexpr Size kMostPlainTerms = 128;

// The functions on arrays may write over their input.
struct Kernels {
  // The product suits any number of rows. It keeps no pointer into a kDiagonal matrix.
  std::unique_ptr<const Product> (*prepare)(Workspace&, const Matrix&);

  // y = function(x + bias). `bias` may be null, and so may `gain`.
  void (*unary)(const Function&, const float* x, const float* bias, float* y, Size count);
  void (*binary)(Binary, Operand left, Operand right, float* y, Size count);
  float (*reduce)(Binary, const float* x, Size count);  // By kAdd, kMaximum or kMinimum.
  // Adds x to sums that do not drift. Each has a *remainder*, which its float could not hold.
  void (*accumulate)(const float* x, float* sums, float* remainders, Size count);
  void (*normalize)(const Normalization&, const float* x, const float* gain, const float* bias,
                    float* y);
  void (*softmax)(const float* x, float* y, Size count, bool logarithm);

  // y[i] += Σ x[tap][i] * weights[tap * count + i]
  void (*add_taps)(In x, const float* weights, Size taps, Size count, float* y);
  void (*attend)(const Head&, const Cache&, const Queries&, Out y, float* scratch);

  CellStep elman, lstm, coupled_lstm, gru, gru_reset, gru_after_reset;

  void (*small_product)(const SmallProduct&, const float* a, const float* b, float* c);
  // Multiplies complex numbers in place. Both arrays are [rows][real, imaginary][columns].
  void (*rotate)(float* numbers, const float* factors, Size rows, Size columns);

  // A move fills a vector of `lanes`, and reads `window` floats even where its row ends before.
  Size lanes, window;
  void (*move)(const Move*, Size count, const float* const* rows, float* y, Size outputs);
  void (*stencil)(const Stencil&, const float* x, float* y);
};

// Throws std::invalid_argument if this processor does not run the instruction set.
const Kernels& KernelsFor(InstructionSet instruction_set);

}  // namespace compressproj
