#include "psm2_pair.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

psm2_ep_t endpoint;
psm2_mq_t queue;
psm2_epaddr_t peer;

static void join(int rank, int socket) {
    int major = PSM2_VERNO_MAJOR, minor = PSM2_VERNO_MINOR;
    psm2_uuid_t job = {1};
    psm2_epid_t own, other;
    psm2_error_t outcome;
    struct psm2_ep_open_opts options;
    MUST(psm2_init(&major, &minor));
    MUST(psm2_ep_open_opts_get_defaults(&options));
    options.unit = rank;
    MUST(psm2_ep_open(job, &options, &endpoint, &own));
    MUST(psm2_mq_init(endpoint, PSM2_MQ_ORDERMASK_ALL, NULL, 0, &queue));
    if (write(socket, &own, sizeof own) < 0 || read(socket, &other, sizeof other) != sizeof other)
        errx(1, "the other process has gone");
    MUST(psm2_ep_connect(endpoint, 1, &other, NULL, &outcome, &peer, 60e9));
}

int main(void) {
    int sockets[2], status = 0;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets))
        err(1, "socketpair");
    int rank = fork() == 0;
    close(sockets[!rank]);
    join(rank, sockets[rank]);
    play(rank, sockets[rank]);
    MUST(psm2_ep_close(endpoint, PSM2_EP_CLOSE_GRACEFUL, 1e9));
    MUST(psm2_finalize());
    if (rank == 0)
        wait(&status);
    return status != 0;
}
