/* A program with MSVC's conventions calls the DLL. It has no C library, so clang can build it
 * without MSVC's files. Its folder holds halving.cprt as "modèle 模型.cprt". A failed check makes
 * its line the exit code. */
#include "compressproj.h"

#if !defined(_MSC_VER)
#error "Compile this for x86_64-pc-windows-msvc."
#endif

#define CHECK(condition) \
  if (!(condition)) return __LINE__

int _fltused; /* MSVC's C library would define this. */

int mainCRTStartup(void) {
  static float x[8] = {1, 2, 3, 4, 5, 6, 7, 8}, y[8];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  cprt_model* model;
  cprt_stream* stream;
  CHECK(cprt_load_memory("CPRT", 4, &model) == CPRT_BAD_FILE && cprt_last_error()[0] == 'T');
  CHECK(cprt_load_file("modèle 模型.cprt", &model) == CPRT_OK);
  CHECK(cprt_input(model, 0)->type == CPRT_FLOAT32 && cprt_input(model, 0)->width == 8);
  CHECK(cprt_stream_create(model, 1, 2, &stream) == CPRT_OK);
  cprt_model_free(model);
  CHECK(cprt_stream_run(stream, 1, inputs, outputs) == CPRT_OK);
  for (int i = 0; i < 8; ++i) CHECK(y[i] == x[i] / 2);
  cprt_stream_free(stream);
  return 0;
}
