/* Starts the two processes of a test. */
#ifndef RANKS_H
#define RANKS_H

#include <stddef.h>

/* Returns 0 in one process and 1 in the other, each pinned to its CPU, with `size` zeroed bytes
 * at `*shared` in common. The calling process waits for them and exits. */
int ranks_start(char **argv, const int cpus[2], size_t size, void **shared);

#endif
