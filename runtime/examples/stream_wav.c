/* Streams a WAV file through a model, a frame at a time, as an audio callback would:
 *
 *     stream_wav MODEL.cprt IN.wav OUT.wav HOP
 *
 * The model maps a frame of samples to a frame of as many. A new frame begins every HOP samples,
 * and the model's frames are added up where they overlap. libsndfile reads the input, which has
 * one channel. The output is 16-bit PCM, as long as the input and in time with it. */
#include <compressproj.h>
#include <math.h>
#include <sndfile.h>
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

/* Reads to the end, since a file that was written to a pipe does not know its length. */
static float* ReadSound(const char* path, int* rate, size_t* count) {
  SF_INFO info = {0};
  SNDFILE* file = sf_open(path, SFM_READ, &info);
  if (!file) Stop(path, sf_strerror(NULL));
  if (info.channels != 1) Stop(path, "is not mono; convert it with: ffmpeg -i IN -ac 1 OUT.wav");
  float* samples = NULL;
  size_t room = 0;
  for (*count = 0; *count == room;) {
    room = 2 * room + 65536;
    samples = realloc(samples, room * sizeof *samples);
    if (!samples) Stop(path, "needs more memory");
    *count += (size_t)sf_read_float(file, samples + *count, (sf_count_t)(room - *count));
  }
  if (sf_error(file)) Stop(path, sf_strerror(file));
  if (*count == 0)
    Stop(path, "has no samples; if it was left unfinished, mend it with: ffmpeg -i IN OUT.wav");
  sf_close(file);
  *rate = info.samplerate;
  return samples;
}

static void WriteWav(const char* path, int rate, const short* samples, size_t count) {
  SF_INFO info = {.samplerate = rate, .channels = 1, .format = SF_FORMAT_WAV | SF_FORMAT_PCM_16};
  SNDFILE* file = sf_open(path, SFM_WRITE, &info);
  if (!file || sf_write_short(file, samples, (sf_count_t)count) != (sf_count_t)count)
    Stop(path, sf_strerror(file));
  if (sf_close(file)) Stop(path, "cannot be written");
}

/* Returns the samples in a frame. */
static size_t FrameOf(const cprt_model* model, const char* path) {
  const cprt_port *in = cprt_input(model, 0), *out = cprt_output(model, 0);
  if (cprt_input_count(model) != 1 || cprt_output_count(model) != 1 || in->width != out->width ||
      cprt_step_multiple(model) != 1 || cprt_stream_output_steps(model, 0, 1) != 1 ||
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
  int rate;
  size_t length, clipped = 0;
  float* const samples = ReadSound(arguments[2], &rate, &length);

  float* const heard = calloc(3 * frame, sizeof(float));
  short* const result = calloc(length, sizeof(short));
  if (!heard || !result) Stop(path, "needs more memory");
  float *const made = heard + frame, *const sum = made + frame;
  const void* inputs[] = {heard};
  void* outputs[] = {made};
  const size_t delay = frame - hop; /* A sample is final once this many more have been heard. */
  for (size_t at = 0; at < length + delay; at += hop) {
    memmove(heard, heard + hop, delay * sizeof(float));
    for (size_t i = 0; i < hop; ++i) heard[delay + i] = at + i < length ? samples[at + i] : 0;
    Check(cprt_stream_run(stream, /*steps=*/1, inputs, outputs), path);
    for (size_t i = 0; i < frame; ++i) sum[i] = (i < delay ? sum[i + hop] : 0) + made[i];
    for (size_t i = 0; i < hop; ++i) {
      if (at + i < delay || at + i - delay >= length) continue;
      const float wanted = roundf(sum[i] * 32768), possible = fminf(fmaxf(wanted, -32768), 32767);
      clipped += wanted != possible;
      result[at + i - delay] = (short)possible;
    }
  }
  if (clipped) fprintf(stderr, "%zu samples were too loud, and are clipped.\n", clipped);

  WriteWav(arguments[3], rate, result, length);
  free(result);
  free(heard);
  free(samples);
  cprt_stream_free(stream);
  cprt_model_free(model);
  return 0;
}
