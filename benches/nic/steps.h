#pragma once

// Runs `turn` in each of two processes that `socket` joins, rank 0 first. A turn receives a message
// and sends a reply. Rank 0 prints the median turn's instructions, system calls and allocations.
void steps_run(int rank, int socket, void (*turn)(void *), void *context);
