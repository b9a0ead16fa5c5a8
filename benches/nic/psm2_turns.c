// libpsm2's side of benches/instructions.
#include <stddef.h>

#include "../../tests/lab/hfi1/psm2_pair.h"
#include "steps.h"

#define TAG 7

static void turn(void *context) {
    psm2_mq_req_t receive;
    psm2_mq_status_t status;
    uint64_t number;
    (void)context;
    MUST(psm2_mq_irecv(queue, TAG, ~0ull, 0, &number, sizeof number, NULL, &receive));
    MUST(psm2_mq_wait(&receive, &status));
    number++;
    MUST(psm2_mq_send(queue, peer, 0, TAG, &number, sizeof number));
}

void play(int rank, int socket) {
    uint64_t first = 0;
    if (rank == 1)
        MUST(psm2_mq_send(queue, peer, 0, TAG, &first, sizeof first));
    steps_run(rank, socket, turn, NULL);
}
