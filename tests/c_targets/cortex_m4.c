/* Start-up code for QEMU's mps2-an386. Files are the host's, through semihosting. */
#include "target.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define TICK_CONTROL REGISTER(0xE000E010)
#define TICK_RELOAD REGISTER(0xE000E014)
#define TICK_VALUE REGISTER(0xE000E018)
#define MOST_TICKS 0xFFFFFFu
#define UNTOUCHED 0xA5C3F00Du
enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x18 };
enum { READING = 1, WRITING = 5, SUCCESS = 0x20026, FAILURE = 0x20023 };

extern uint32_t data_image[], data_start[], data_end[], zeros_end[], stack_end[], stack_start[];
int main(void);
void reset(void);

static uint32_t in, out, ticks_before;
static struct { uint32_t stack_bytes, ticks; } used;

static uint32_t host(uint32_t operation, uint32_t argument) {
  register uint32_t r0 __asm__("r0") = operation;
  register uint32_t r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

static uint32_t host_with(uint32_t operation, uint32_t a, uint32_t b, uint32_t c) {
  const uint32_t block[3] = {a, b, c};
  return host(operation, (uint32_t)block);
}

int take(void *data, uint32_t size) { return host_with(READ, in, (uint32_t)data, size) == 0; }
void give(const void *data, uint32_t size) { host_with(WRITE, out, (uint32_t)data, size); }

/* These two keep nothing on the stack, so all that lies below their caller's frame is the step's. */
static inline __attribute__((always_inline)) volatile uint32_t *stack_pointer(void) {
  volatile uint32_t *pointer;
  __asm__ volatile("mov %0, sp" : "=r"(pointer));
  return pointer;
}

void begin_step(void) {
  for (volatile uint32_t *word = stack_end; word < stack_pointer(); ++word) *word = UNTOUCHED;
  ticks_before = TICK_VALUE;
}

void end_step(void) {
  used.ticks += (ticks_before - TICK_VALUE) & MOST_TICKS;
  volatile uint32_t *word = stack_end;
  while (*word == UNTOUCHED) ++word;
  const uint32_t bytes = word < stack_pointer() ? 4 * (uint32_t)(stack_pointer() - word) : 0;
  if (bytes > used.stack_bytes) used.stack_bytes = bytes;
}

static void fault(void) { host(EXIT, FAILURE); }

void reset(void) {
  COPROCESSOR_ACCESS |= 0xFu << 20; /* the FPU */
  __asm__ volatile("dsb\n isb" ::: "memory");
  volatile uint32_t *word = data_start;
  for (const uint32_t *image = data_image; word < data_end;) *word++ = *image++;
  while (word < zeros_end) *word++ = 0;
  TICK_RELOAD = MOST_TICKS;
  TICK_CONTROL = 5; /* on, by the processor's clock, with no interrupt */
  in = host_with(OPEN, (uint32_t)"in", READING, 2);
  out = host_with(OPEN, (uint32_t)"out", WRITING, 3);
  const int status = main();
  out = host_with(OPEN, (uint32_t)"used", WRITING, 4);
  give(&used, sizeof used);
  host(EXIT, status ? FAILURE : SUCCESS);
}

__attribute__((section(".vectors"), used)) static const struct {
  uint32_t *stack;
  void (*handlers[6])(void);
} vectors = {stack_start, {reset, fault, fault, fault, fault, fault}};
