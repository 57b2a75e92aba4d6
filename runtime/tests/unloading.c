/* A host runs a model on two threads, frees it, and unloads the library: unloading LIBRARY MODEL */
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "compressproj.h"

enum { kBatch = 1024, kMostWidth = 32 }; /* The batch gives a second thread enough work. */

#define FOUND(name) ((__typeof__(&name))dlsym(library, #name))

static void Check(int condition, const char* claim) {
  if (condition) return;
  fprintf(stderr, "FAILED: %s\n", claim);
  _Exit(1);
}

static int Threads(void) {
  DIR* folder = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent* entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
  closedir(folder);
  return count;
}

/* Gives the number of threads while the stream lived. */
static int Play(const char* path, const char* model_path) {
  static float x[kBatch * kMostWidth], y[kBatch * kMostWidth];
  const void* inputs[] = {x};
  void* outputs[] = {y};
  void* library = dlopen(path, RTLD_NOW);
  cprt_model* model;
  cprt_stream* stream;
  Check(library && FOUND(cprt_load_file)(model_path, &model) == CPRT_OK, "the model loads");
  Check(FOUND(cprt_stream_create)(model, kBatch, 2, &stream) == CPRT_OK, "a stream is made");
  FOUND(cprt_model_free)(model);
  Check(FOUND(cprt_stream_run)(stream, 1, inputs, outputs) == CPRT_OK, "the stream runs");
  const int threads = Threads();
  FOUND(cprt_stream_free)(stream);
  Check(dlclose(library) == 0, "the library is closed");
  return threads;
}

int main(int count, char** arguments) {
  Check(count == 3, "a library and a model are given");
  for (int round = 0; round < 5; ++round) {
    const int playing = Play(arguments[1], arguments[2]);
    /* The kernel lists a thread for a moment after it is joined. A sanitizer has one of its own. */
    for (int tries = 0; Threads() == playing && tries < 5000; ++tries) usleep(1000);
    Check(Threads() == playing - 1, "the model's thread has ended");
  }
  return 0;
}
