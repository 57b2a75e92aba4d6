/* The C interface of compressproj's runtime, which runs the files that
 * cp.export(model, path, format="runtime") writes.
 *
 * A *model* never changes after it is loaded, so any number of threads may use it at once.
 * A *stream* runs a model on one part of a sequence after another, and carries the state between
 * the parts. One thread at a time may use a stream.
 *
 * Arrays are packed, with the last index running fastest. A *sequence* is [batch][steps][width],
 * and any other input or output is [batch][width]. The caller owns them all. Inputs and outputs
 * are passed as arrays of pointers, in the order of cprt_input and cprt_output. */
#ifndef COMPRESSPROJ_H_
#define COMPRESSPROJ_H_

#include <stddef.h>

#if defined(__GNUC__) && !defined(_WIN32) /* A DLL has a list of what it exports. */
#define CPRT_API __attribute__((visibility("default")))
#else
#define CPRT_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum cprt_result {
  CPRT_OK = 0,
  CPRT_BAD_ARGUMENT = 1,  /* A pointer, a size, or an id in an input does not fit. */
  CPRT_CANNOT_READ = 2,   /* The file cannot be opened or read. errno says why. */
  CPRT_BAD_FILE = 3,      /* The file is damaged, cut short, or not a model. */
  CPRT_NEWER_FILE = 4,    /* The file needs a later version of this library. */
  CPRT_CANNOT_STREAM = 5, /* The model looks ahead in time. Use cprt_run. */
  CPRT_OUT_OF_MEMORY = 6
} cprt_result;

/* Says why the last call that failed on this thread did so, in UTF-8. */
CPRT_API const char* cprt_last_error(void);

/* ---- Models ---- */

typedef struct cprt_model cprt_model;

/* Both set *model to NULL if they fail. The model does not refer to `bytes` afterwards.
 * On Windows, `path` is in UTF-8, and errno is that of the DLL's own C library. */
CPRT_API cprt_result cprt_load_file(const char* path, cprt_model** model);
CPRT_API cprt_result cprt_load_memory(const void* bytes, size_t size, cprt_model** model);

/* Takes NULL too. The model's streams stay valid. Each model has its own threads, which have ended
 * once it and its streams are freed. After the last model, a host may dlclose the library. */
CPRT_API void cprt_model_free(cprt_model* model);

typedef enum cprt_type {
  CPRT_FLOAT32 = 0,
  CPRT_INT32 = 1,
  CPRT_BOOL = 2 /* One byte, 0 or 1. */
} cprt_type;

enum { CPRT_MOST_AXES = 16 }; /* The limit on a port's rank. */

/* A *port* is an input or an output. */
typedef struct cprt_port {
  const char* name;
  cprt_type type;
  int is_sequence;
  size_t declared_steps; /* The length that the Keras model declares, or 0. Others may work too. */
  size_t rank;           /* The number of axes after the batch and the steps. */
  const size_t* shape;   /* Their sizes. */
  size_t width;          /* The product of those sizes. */
} cprt_port;

/* What these return lives as long as the model. An index past the count gives NULL. */
CPRT_API size_t cprt_input_count(const cprt_model* model);
CPRT_API size_t cprt_output_count(const cprt_model* model);
CPRT_API const cprt_port* cprt_input(const cprt_model* model, size_t index);
CPRT_API const cprt_port* cprt_output(const cprt_model* model, size_t index);

/* JSON that says in which lists and dicts the Keras model has its inputs and outputs. */
CPRT_API const char* cprt_nesting(const cprt_model* model);

/* The kernels in use, such as "avx2". At load, the environment's COMPRESSPROJ_ISA can name them. */
CPRT_API const char* cprt_instruction_set(const cprt_model* model);

/* The same for int8 products, such as "avx512_vnni". COMPRESSPROJ_INT8_ISA can name those. */
CPRT_API const char* cprt_int8_instruction_set(const cprt_model* model);

/* ---- Whole sequences ---- */

typedef struct cprt_sizes {
  size_t batch;
  const size_t* steps; /* One for each input. That of an input that is no sequence is not read. */
  size_t threads;      /* The most to use, the caller's included. 0 means 1. */
} cprt_sizes;

/* Gives the steps of each output (1 if it is no sequence), and the scratch that cprt_run needs.
 * If the model streams for ever, the scratch does not grow beyond that of a stream. */
CPRT_API cprt_result cprt_measure(const cprt_model* model, const cprt_sizes* sizes,
                                  size_t* output_steps, size_t* scratch_bytes);

/* Runs the sequences from their start. `scratch` needs no alignment and no initial value. */
CPRT_API cprt_result cprt_run(const cprt_model* model, const cprt_sizes* sizes,
                              const void* const* inputs, void* const* outputs, void* scratch,
                              size_t scratch_bytes);

/* ---- Streams ---- */

typedef struct cprt_stream cprt_stream;

/* Takes all the memory that the stream will ever use, and starts the threads that a call needs.
 * `threads` is as in cprt_sizes. */
CPRT_API cprt_result cprt_stream_create(const cprt_model* model, size_t batch, size_t threads,
                                        cprt_stream** stream);
CPRT_API void cprt_stream_free(cprt_stream* stream);

/* A stream takes a multiple of this many steps. It is 1 unless the model has strides in time. */
CPRT_API size_t cprt_step_multiple(const cprt_model* model);
/* The steps that a stream gives to that output for so many `steps`. Only strides change them. */
CPRT_API size_t cprt_stream_output_steps(const cprt_model* model, size_t index, size_t steps);

/* Runs the next `steps` steps of every sequence. An output that is no sequence is as of the last
 * of them. On one thread, a call that succeeds allocates nothing, takes no lock and makes no system
 * call. A call that fails, as one past the model's max_steps does, leaves the state as it was. */
CPRT_API cprt_result cprt_stream_run(cprt_stream* stream, size_t steps, const void* const* inputs,
                                     void* const* outputs);

/* Returns to the start of a sequence: in every row of the batch, or in one row alone. */
CPRT_API cprt_result cprt_stream_reset(cprt_stream* stream);
CPRT_API cprt_result cprt_stream_reset_row(cprt_stream* stream, size_t row);

/* The state is float[batch][cprt_state_size], and `count` must be the product of the two. A row is
 * all that a stream knows of its sequence, and a row of zeros is the start of one. */
CPRT_API size_t cprt_state_size(const cprt_model* model);
CPRT_API cprt_result cprt_stream_read_state(const cprt_stream* stream, float* state, size_t count);
CPRT_API cprt_result cprt_stream_write_state(cprt_stream* stream, const float* state, size_t count);

/* ---- Where the bytes and the time go ---- */

/* A model is a list of *operations*, each made from a layer or from a part of one. */
typedef struct cprt_operation_info {
  const char* name; /* The layer's. */
  const char* kind;
  size_t bytes; /* In the file. A shared matrix counts for the first operation that uses it. */
} cprt_operation_info;

CPRT_API size_t cprt_operation_count(const cprt_model* model);
CPRT_API const cprt_operation_info* cprt_operation(const cprt_model* model, size_t index);

/* Is cprt_run, and also writes the time of each operation into `seconds`. */
CPRT_API cprt_result cprt_run_timed(const cprt_model* model, const cprt_sizes* sizes,
                                    const void* const* inputs, void* const* outputs, void* scratch,
                                    size_t scratch_bytes, double* seconds);

#ifdef __cplusplus
}
#endif

#endif /* COMPRESSPROJ_H_ */
