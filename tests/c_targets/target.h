/* What a test's main needs of the machine that it runs on. */
#include <stdint.h>

int take(void *data, uint32_t size);        /* from the file "in"; false at its end */
void give(const void *data, uint32_t size); /* to the file "out" */
void begin_step(void);
void end_step(void);
