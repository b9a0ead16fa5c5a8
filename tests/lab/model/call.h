// Calls from a process to a device model, over the Unix socket that stands in for the device file.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// A request, or the reply to one.
struct call {
    int64_t code; // The operation; in a reply, 0 or a negative errno.
    uint64_t arg[4];
    uint8_t data[160];
};

// The code of the message that stands for an interrupt. It only makes the socket readable.
#define CALL_INTERRUPT INT64_MAX

// Both pass along a descriptor unless it is -1, and return false if the other side has gone.
bool call_send(int socket, const struct call *call, int passed);
bool call_receive(int socket, struct call *call, int *passed);

// Connects to the model at `path`. Returns -1 and sets errno on failure.
int call_connect(const char *path, bool close_on_exec);

// Replaces `call` with its reply, and returns the reply's code. `passed` may be null.
int call_model(int socket, struct call *call, int *passed);
