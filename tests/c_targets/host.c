#include <stdio.h>

#include "target.h"

int take(void *data, uint32_t size) {
  static FILE *in;
  if (!in) in = fopen("in", "rb");
  return fread(data, size, 1, in) == 1;
}

void give(const void *data, uint32_t size) {
  static FILE *out;
  if (!out) out = fopen("out", "wb");
  fwrite(data, size, 1, out);
}

void begin_step(void) {}
void end_step(void) {}
