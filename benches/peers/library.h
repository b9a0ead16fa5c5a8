/* The part of a messaging library that measure.c times. Each function exits on failure. */
#ifndef LIBRARY_H
#define LIBRARY_H

#include <stddef.h>

/* Messages in flight while streaming. A rank has at most one more operation open than this. */
#define STREAM_DEPTH 64
#define MESSAGE_TAG 0x7a

struct address {
    unsigned char bytes[4096];
};

/* Opens an endpoint that is reachable only from this host, for messages up to `longest`. */
void library_start(const char *transport, size_t longest, struct address *own);
void library_connect(const struct address *other);
void library_stop(void);

void library_post_send(const void *message, size_t length);
void library_post_receive(void *buffer, size_t length);
void library_poll(void);
/* Polls until no posted operation is left. */
void library_drain(void);

#endif
