/* Streams a WAV file through a model, a frame at a time, as an audio callback would:
 *
 *     stream_wav MODEL.cprt IN.wav OUT.wav HOP
 *
 * The model maps a frame of samples to a frame of as many. A new frame begins every HOP samples,
 * and the model's frames are added up where they overlap. The file is 16-bit mono PCM. The output
 * is as long as the input, and in time with it. */
#include <compressproj.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void Stop(const char* subject, const char* message) {
  fprintf(stderr, "%s: %s\n", subject, message);
  exit(1);
}

static void Check(cprt_result result, const char* model) {
  if (result != CPRT_OK) Stop(model, cprt_last_error());
}

/* WAV is little-endian, as is every processor that the runtime supports. */
typedef struct {
  char name[4];
  uint32_t bytes;
} Chunk;

typedef struct {
  uint16_t encoding, channels;
  uint32_t rate, bytes_per_second;
  uint16_t bytes_per_sample, bits;
} Format;

/* Reads all samples, past any chunks that an editor has added. */
static int16_t* ReadWav(const char* path, Format* format, size_t* count) {
  FILE* file = fopen(path, "rb");
  char start[12];
  Chunk chunk;
  if (!file) Stop(path, "cannot be opened");
  if (fread(start, 12, 1, file) != 1 || memcmp(start, "RIFF", 4) || memcmp(start + 8, "WAVE", 4)) {
    Stop(path, "is not a WAV file");
  }
  memset(format, 0, sizeof *format);
  for (;;) {
    if (fread(&chunk, sizeof chunk, 1, file) != 1) Stop(path, "has no samples");
    if (memcmp(chunk.name, "data", 4) == 0) break;
    long rest = (long)chunk.bytes + chunk.bytes % 2;
    if (memcmp(chunk.name, "fmt ", 4) == 0 && chunk.bytes >= sizeof *format) {
      rest -= (long)fread(format, 1, sizeof *format, file);
    }
    fseek(file, rest, SEEK_CUR);
  }
  if (format->encoding != 1 || format->channels != 1 || format->bits != 16) {
    Stop(path,
         "is not 16-bit mono PCM; convert it with: ffmpeg -i IN -ac 1 -c:a pcm_s16le OUT.wav");
  }
  *count = chunk.bytes / sizeof(int16_t);
  int16_t* samples = malloc(chunk.bytes + (size_t)1);
  if (!samples || fread(samples, sizeof *samples, *count, file) != *count) {
    Stop(path, "has fewer samples than its header says");
  }
  fclose(file);
  return samples;
}

static void WriteWav(const char* path, const Format* format, const int16_t* samples, size_t count) {
  const uint32_t bytes = (uint32_t)(count * sizeof *samples);
  const Chunk whole = {{'R', 'I', 'F', 'F'}, 4 + 2 * sizeof(Chunk) + sizeof *format + bytes};
  const Chunk described = {{'f', 'm', 't', ' '}, sizeof *format},
              data = {{'d', 'a', 't', 'a'}, bytes};
  FILE* file = fopen(path, "wb");
  if (!file) Stop(path, "cannot be written");
  fwrite(&whole, sizeof whole, 1, file);
  fputs("WAVE", file);
  fwrite(&described, sizeof described, 1, file);
  fwrite(format, sizeof *format, 1, file);
  fwrite(&data, sizeof data, 1, file);
  fwrite(samples, sizeof *samples, count, file);
  if (ferror(file) | fclose(file)) Stop(path, "cannot be written");
}

/* Returns the samples in a frame. */
static size_t FrameOf(const cprt_model* model, const char* path) {
  const cprt_port *in = cprt_input(model, 0), *out = cprt_output(model, 0);
  if (cprt_input_count(model) != 1 || cprt_output_count(model) != 1 || in->width != out->width ||
      in->type != CPRT_FLOAT32 || out->type != CPRT_FLOAT32) {
    Stop(path, "does not map a frame of floats to a frame of as many");
  }
  return in->width;
}

int main(int count, char** arguments) {
  if (count != 5) Stop("usage", "stream_wav MODEL.cprt IN.wav OUT.wav HOP");
  const char* const path = arguments[1];
  cprt_model* model;
  cprt_stream* stream;
  Check(cprt_load_file(path, &model), "model");
  Check(cprt_stream_create(model, /*batch=*/1, /*threads=*/1, &stream), path);
  char* end;
  const size_t frame = FrameOf(model, path), hop = strtoul(arguments[4], &end, 10);
  if (*end || hop < 1 || hop > frame)
    Stop(arguments[4], "HOP must be from 1 to the frame's length");
  Format format;
  size_t length, clipped = 0;
  int16_t* samples = ReadWav(arguments[2], &format, &length);

  float* const heard = calloc(3 * frame, sizeof(float));
  if (!heard) Stop(path, "needs more memory");
  float *const made = heard + frame, *const sum = made + frame;
  const void* inputs[] = {heard};
  void* outputs[] = {made};
  const size_t delay = frame - hop; /* A sample is final once this many more have been heard. */
  for (size_t at = 0; at < length + delay; at += hop) {
    memmove(heard, heard + hop, delay * sizeof(float));
    for (size_t i = 0; i < hop; ++i)
      heard[delay + i] = at + i < length ? samples[at + i] / 32768.0f : 0;
    Check(cprt_stream_run(stream, /*steps=*/1, inputs, outputs), path);
    for (size_t i = 0; i < frame; ++i) sum[i] = (i < delay ? sum[i + hop] : 0) + made[i];
    for (size_t i = 0; i < hop; ++i) {
      if (at + i < delay || at + i - delay >= length) continue;
      const float wanted = roundf(sum[i] * 32768), possible = fminf(fmaxf(wanted, -32768), 32767);
      clipped += wanted != possible;
      samples[at + i - delay] = (int16_t)possible;
    }
  }
  if (clipped) fprintf(stderr, "%zu samples were too loud, and are clipped.\n", clipped);

  WriteWav(arguments[3], &format, samples, length);
  free(heard);
  free(samples);
  cprt_stream_free(stream);
  cprt_model_free(model);
  return 0;
}
