/* The part of a messaging library that measure.c times. Each function exits on failure. */
#ifndef LIBRARY_H
#define LIBRARY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Messages in flight while streaming. A rank has at most one more operation open than this. */
#define STREAM_DEPTH 64

/* What a test needs beside messages. A library may be slower if it is asked for more. */
enum needs { MESSAGES, ONE_SIDED, ATOMICS };

struct address {
    unsigned char bytes[4096];
};

/* Opens an endpoint that is reachable only from this host, for messages up to `longest`. */
void library_start(const char *transport, size_t longest, struct address *own, enum needs needs);
void library_connect(const struct address *other);
void library_stop(void);

void library_post_send(const void *message, size_t length, uint64_t tag);
void library_post_receive(void *buffer, size_t length, uint64_t tag);
void library_poll(void);
/* Polls until no posted operation is left. */
void library_drain(void);

/* Not every library has the rest. */
#define OPTIONAL __attribute__((weak))

/* Opens memory to the other rank, and gives its start. If `memory` is null, the library finds some. */
OPTIONAL void *library_open_window(void *memory, size_t length, struct address *own);
OPTIONAL void library_reach_window(const struct address *other);
/* It has ended once the other rank can see the bytes. */
OPTIONAL void library_post_put(const void *bytes, size_t length, size_t offset);
OPTIONAL void library_post_get(void *buffer, size_t length);
OPTIONAL void library_post_increment(uint64_t *earlier);

#endif
