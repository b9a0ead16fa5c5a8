/* One round of each kind of `tautline bench`, on any library. */
#ifndef ROUNDS_H
#define ROUNDS_H

#include "library.h"

struct kind {
    const char *name;
    /* Gives the time that counts if that is positive, and else the time to leave out. */
    int64_t (*round)(void);
    /* How its figure is given, and how many messages a round counts as. */
    enum { LATENCY, THROUGHPUT, MESSAGE_TIME } figure;
    enum { ONE, TWO, SHARED_WINDOW, WINDOW } messages;
    enum needs needs;
};

/* Makes the buffers of a test, and gives its kind. */
const struct kind *rounds_prepare(const char *name, size_t size, bool leads);
/* Opens the window of a one-sided test, in the library's memory if it `allocates`. */
void rounds_open_window(bool allocates, struct address *own);
int rounds_messages(void);
/* A feed's next round is due at once. */
void rounds_restart(void);
int64_t now_ns(void);

#endif
