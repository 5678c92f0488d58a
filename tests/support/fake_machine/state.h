/* The fake machine's state, which NVML, CUDA and the tests share.
 *
 * It is the file named by FAKE_GPUS_STATE, read afresh by each call: lines of "DEVICE KEY INDEX VALUE".
 * GPU n is device n, its MIG instance m is device 100 * (n + 1) + m, and the driver is device -1.
 * Beside it, the folder "<state>.use" has a file "GPU-PID" for each CUDA context, with the bytes that it holds. */
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DRIVER = -1, ABSENT = -2 };

static inline const char *state_file(void) { return getenv("FAKE_GPUS_STATE"); }

static inline long long at(int device, const char *key, long long index) {
  FILE *state = fopen(state_file(), "re");
  long long line_index, value, found = ABSENT;
  int line_device;
  char line_key[32];
  if (!state) return ABSENT;
  while (fscanf(state, "%d %31s %lld %lld", &line_device, line_key, &line_index, &value) == 4)
    if (line_device == device && line_index == index && !strcmp(line_key, key)) found = value;
  fclose(state);
  return found;
}

static inline long long get(int device, const char *key) {
  long long value = at(device, key, 0);
  return value == ABSENT ? 0 : value;
}
