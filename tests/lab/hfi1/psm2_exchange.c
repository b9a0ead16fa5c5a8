// Checks every byte of messages of many sizes, both ways. They are enough to wrap every ring.
#include <unistd.h>

#include "psm2_pair.h"

#define ROUNDS 10
#define LONGEST (1 << 20)

static uint32_t finish(psm2_mq_req_t *request) {
    psm2_mq_status_t status;
    while (psm2_mq_test(request, &status) != PSM2_OK)
        if (psm2_poll(endpoint) != PSM2_OK)
            usleep(20);
    MUST(status.error_code);
    return status.nbytes;
}

static uint8_t pattern(int rank, int message, uint32_t at) {
    return at * 7 + (at >> 8) + message * 3 + rank;
}

void play(int rank, int socket) {
    static const uint32_t sizes[] = {0, 1, 8, 9, 63, 64, 1000, 8192, 20001, 100000, LONGEST};
    static uint8_t out[LONGEST], in[LONGEST];
    const int kinds = sizeof sizes / sizeof *sizes;
    (void)socket;
    for (int message = 0; message < ROUNDS * kinds; message++) {
        uint32_t size = sizes[message % kinds];
        psm2_mq_req_t receive, send;
        for (uint32_t at = 0; at < size; at++)
            out[at] = pattern(rank, message, at);
        MUST(psm2_mq_irecv(queue, message, ~0ull, 0, in, LONGEST, NULL, &receive));
        MUST(psm2_mq_isend(queue, peer, 0, message, out, size, NULL, &send));
        if (finish(&receive) != size)
            errx(1, "message %d has the wrong length", message);
        finish(&send);
        for (uint32_t at = 0; at < size; at++)
            if (in[at] != pattern(!rank, message, at))
                errx(1, "message %d is wrong at byte %u", message, at);
    }
}
