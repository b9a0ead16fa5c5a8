// Two processes that libpsm2 connects, one on each unit. psm2_pair.c has their `main`.
#pragma once

#include <err.h>
#include <psm2.h>
#include <psm2_mq.h>

#define MUST(call)                                                                                 \
    do {                                                                                           \
        psm2_error_t error = (call);                                                               \
        if (error != PSM2_OK)                                                                      \
            errx(1, "%s: %s", #call, psm2_error_get_string(error));                                \
    } while (0)

extern psm2_ep_t endpoint;
extern psm2_mq_t queue;
extern psm2_epaddr_t peer;

// What each process does once they are connected. `socket` joins them too.
void play(int rank, int socket);
