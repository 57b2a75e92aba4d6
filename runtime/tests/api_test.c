/* The C interface, from C, on the stored models: their results are Keras', whole and in chunks. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "compressproj.h"

enum { kBatch = 3, kSteps = 12, kMostOutputs = 64 };

#define CHECK(condition) Check(condition, #condition, __LINE__)

static const char* model_in_use = "";

static void Check(int condition, const char* claim, int line) {
  if (condition) return;
  fprintf(stderr, "FAILED at line %d, for '%s': %s\n%s\n", line, model_in_use, claim,
          cprt_last_error());
  _Exit(1);
}

static void* ReadFile(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  CHECK(file && fseek(file, 0, SEEK_END) == 0);
  *size = (size_t)ftell(file);
  void* bytes = malloc(*size);
  rewind(file);
  CHECK(fread(bytes, 1, *size, file) == *size);
  fclose(file);
  return bytes;
}

static void CheckClose(const float* got, const float* expected, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    CHECK(fabsf(got[i] - expected[i]) <= 1e-4f * (1 + fabsf(expected[i])));
  }
}

/* `data` is the input, and then the expected outputs. */
static void TestWhole(const cprt_model* model, const float* data, size_t floats, size_t threads) {
  const size_t steps = kSteps, count = cprt_output_count(model);
  const cprt_sizes sizes = {kBatch, &steps, threads};
  size_t lengths[kMostOutputs], bytes;
  void* outputs[kMostOutputs];
  CHECK(count <= kMostOutputs && cprt_measure(model, &sizes, lengths, &bytes) == CPRT_OK);
  for (size_t i = 0; i < count; ++i) {
    lengths[i] *= kBatch * cprt_output(model, i)->width;
    outputs[i] = malloc(lengths[i] * sizeof(float));
  }
  char* scratch = memset(malloc(bytes + 1), 0xff, bytes + 1); /* NaN shows any read of it. */
  const void* inputs[] = {data};
  CHECK(cprt_run(model, &sizes, inputs, outputs, scratch, bytes - 1) == CPRT_BAD_ARGUMENT);
  CHECK(cprt_run(model, &sizes, inputs, outputs, scratch + 1, bytes) == CPRT_OK);
  const float* expected = data + kBatch * kSteps * cprt_input(model, 0)->width;
  for (size_t i = 0; i < count; expected += lengths[i++]) {
    CheckClose(outputs[i], expected, lengths[i]);
    free(outputs[i]);
  }
  CHECK(expected == data + floats);
  free(scratch);
}

/* Of one sequence in a stream. */
static size_t OutputFloats(const cprt_model* model, size_t index, size_t steps) {
  return cprt_stream_output_steps(model, index, steps) * cprt_output(model, index)->width;
}

/* Runs the last sequence of the batch in chunks of `size`, each in a stream that is handed the
 * state. */
static void TestChunks(const cprt_model* model, const float* data, size_t size) {
  const size_t width = cprt_input(model, 0)->width, count = cprt_output_count(model);
  const size_t state_size = cprt_state_size(model), example = kBatch - 1;
  float* state = calloc(state_size, sizeof(float));
  void* outputs[kMostOutputs];
  for (size_t i = 0; i < count; ++i) {
    outputs[i] = malloc(OutputFloats(model, i, size) * sizeof(float));
  }
  for (size_t first = 0; first < kSteps; first += size) {
    cprt_stream* stream;
    const void* inputs[] = {data + (example * kSteps + first) * width};
    CHECK(cprt_stream_create(model, 1, 1, &stream) == CPRT_OK);
    CHECK(cprt_stream_run(stream, size, inputs, outputs) == CPRT_OK);
    CHECK(cprt_stream_reset(stream) == CPRT_OK);
    CHECK(cprt_stream_write_state(stream, state, state_size) == CPRT_OK);
    CHECK(cprt_stream_run(stream, size, inputs, outputs) == CPRT_OK);
    CHECK(cprt_stream_read_state(stream, state, state_size + 1) == CPRT_BAD_ARGUMENT);
    CHECK(cprt_stream_read_state(stream, state, state_size) == CPRT_OK);
    cprt_stream_free(stream);
    const float* expected = data + kBatch * kSteps * width;
    for (size_t i = 0; i < count; ++i) {
      const size_t row = OutputFloats(model, i, kSteps);
      if (cprt_output(model, i)->is_sequence) {
        CheckClose(outputs[i], expected + example * row + OutputFloats(model, i, first),
                   OutputFloats(model, i, size));
      } else if (first + size == kSteps) {
        CheckClose(outputs[i], expected + example * row, row);
      }
      expected += kBatch * row;
    }
  }
  for (size_t i = 0; i < count; ++i) free(outputs[i]);
  free(state);
}

/* Runs the batch twice, and resets its middle row in between. Only that row gives Keras' outputs
 * again, and the others go on as if it had not been reset. */
static void TestResetOfOneRow(const cprt_model* model, const float* data) {
  const size_t count = cprt_output_count(model), size = cprt_state_size(model);
  const void* inputs[] = {data};
  void* outputs[kMostOutputs];
  float* state = malloc(2 * kBatch * size * sizeof(float));
  for (size_t i = 0; i < count; ++i) {
    outputs[i] = malloc(kBatch * OutputFloats(model, i, kSteps) * sizeof(float));
  }
  cprt_stream* stream;
  CHECK(cprt_stream_create(model, kBatch, 1, &stream) == CPRT_OK);
  CHECK(cprt_stream_run(stream, kSteps, inputs, outputs) == CPRT_OK);
  CHECK(cprt_stream_read_state(stream, state, kBatch * size) == CPRT_OK);
  CHECK(cprt_stream_reset_row(stream, kBatch) == CPRT_BAD_ARGUMENT);
  CHECK(cprt_stream_reset_row(stream, 1) == CPRT_OK);
  CHECK(cprt_stream_read_state(stream, state + kBatch * size, kBatch * size) == CPRT_OK);
  memset(state + size, 0, size * sizeof(float));
  CHECK(memcmp(state, state + kBatch * size, kBatch * size * sizeof(float)) == 0);
  CHECK(cprt_stream_run(stream, kSteps, inputs, outputs) == CPRT_OK);
  cprt_stream_free(stream);
  const float* expected = data + kBatch * kSteps * cprt_input(model, 0)->width;
  for (size_t i = 0; i < count; ++i) {
    const size_t row = OutputFloats(model, i, kSteps);
    CheckClose((float*)outputs[i] + row, expected + row, row);
    expected += kBatch * row;
    free(outputs[i]);
  }
  free(state);
}

static void TestScratchDoesNotGrowWithTheSteps(const cprt_model* model) {
  size_t lengths[kMostOutputs], bytes[2];
  for (size_t i = 0; i < 2; ++i) {
    const size_t steps = i ? 100000 : 1000;
    const cprt_sizes sizes = {kBatch, &steps, 1};
    CHECK(cprt_measure(model, &sizes, lengths, &bytes[i]) == CPRT_OK);
  }
  CHECK(bytes[0] == bytes[1]);
}

static void TestDamage(char* file, size_t size) {
  cprt_model* model;
  for (size_t length = 0; length < size; length += 1 + length / 8) {
    CHECK(cprt_load_memory(file, length, &model) == CPRT_BAD_FILE && model == NULL);
    CHECK(strstr(cprt_last_error(), "cut short") != NULL);
  }
  for (size_t at = 0; at < size; at += 1 + at / 16) {
    file[at] ^= 0x10;
    const cprt_result expected = at >= 8 && at < 12 ? CPRT_NEWER_FILE : CPRT_BAD_FILE;
    CHECK(cprt_load_memory(file, size, &model) == expected);
    file[at] ^= 0x10;
  }
}

static void TestModel(const char* folder, const char* name, int streams) {
  char path[4096];
  size_t data_size, file_size;
  cprt_model* model;
  cprt_stream* stream;
  model_in_use = name;
  snprintf(path, sizeof path, "%s/%s.f32", folder, name);
  float* data = ReadFile(path, &data_size);
  snprintf(path, sizeof path, "%s/%s.cprt", folder, name);
  char* file = ReadFile(path, &file_size);
  TestDamage(file, file_size);

  CHECK(cprt_load_memory(file, file_size, &model) == CPRT_OK);
  free(file);
  TestWhole(model, data, data_size / sizeof(float), 1);
  cprt_model_free(model);

  CHECK(cprt_load_file(path, &model) == CPRT_OK);
  CHECK(cprt_input_count(model) == 1 && cprt_input(model, 1) == NULL);
  TestWhole(model, data, data_size / sizeof(float), 3);
  if (streams) {
    const size_t multiple = cprt_step_multiple(model);
    for (size_t size = multiple; size <= 4; size += multiple) TestChunks(model, data, size);
    TestResetOfOneRow(model, data);
    TestScratchDoesNotGrowWithTheSteps(model);
  } else {
    CHECK(cprt_stream_create(model, 1, 1, &stream) == CPRT_CANNOT_STREAM && stream == NULL);
  }
  CHECK(cprt_run(model, NULL, NULL, NULL, NULL, 0) == CPRT_BAD_ARGUMENT);
  cprt_model_free(model);
  free(data);
}

/* This model has no stored outputs. It halves a frame of 8 samples. */
static void TestHalving(const char* folder) {
  const float data[kBatch * kSteps * 8 * 2] = {[5] = 3, [kBatch * kSteps * 8 + 5] = 1.5f};
  char path[4096];
  cprt_model* model;
  model_in_use = "halving";
  snprintf(path, sizeof path, "%s/halving.cprt", folder);
  CHECK(cprt_load_file(path, &model) == CPRT_OK);
  TestWhole(model, data, sizeof data / sizeof *data, 1);
  cprt_model_free(model);
}

int main(int count, char** arguments) {
  cprt_model* model;
  CHECK(count == 2);
  CHECK(cprt_load_file(arguments[1], &model) == CPRT_CANNOT_READ); /* It is a folder. */
  CHECK(cprt_load_file(NULL, &model) == CPRT_BAD_ARGUMENT);
  TestModel(arguments[1], "streaming", 1);
  TestModel(arguments[1], "structures", 1);
  TestModel(arguments[1], "int8", 1);
  TestModel(arguments[1], "attention", 1);
  TestModel(arguments[1], "frames", 1);
  TestModel(arguments[1], "scaled", 1);
  TestModel(arguments[1], "quick", 1);
  TestModel(arguments[1], "whole", 0);
  TestHalving(arguments[1]);
  return 0;
}
