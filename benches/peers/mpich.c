/* MPI's point-to-point calls on MPICH. A transport is "shm", its own shared memory, or "ofi:" and
 * the name of the libfabric provider that is to carry everything. */
#include "library.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

/* MPI's default error handler ends the job, so no call's result needs checking. */
static struct {
    int other;
    MPI_Request open[STREAM_DEPTH + 1];
    int open_count;
} mpi;

void library_start(const char *transport, size_t longest, struct address *own, enum needs needs) {
    (void)longest, (void)own, (void)needs;
    const char *provider = strchr(transport, ':');
    if (provider) {
        setenv("MPIR_CVAR_CH4_NETMOD", "ofi", 1);
        setenv("MPIR_CVAR_NOLOCAL", "1", 1);
        setenv("FI_PROVIDER", provider + 1, 1);
        setenv("FI_TCP_IFACE", "lo", 1);
    } else {
        /* MPICH always opens and polls a network module. This one is idle and stays on the host. */
        setenv("MPIR_CVAR_CH4_NETMOD", "ucx", 1);
        setenv("UCX_TLS", "self,posix", 1);
        setenv("MPIR_CVAR_NOLOCAL", "0", 1);
    }
    MPI_Init(NULL, NULL);
}

void library_connect(const struct address *other) {
    (void)other;
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    mpi.other = 1 - rank;
}

void library_stop(void) { MPI_Finalize(); }

void library_post_send(const void *message, size_t length, uint64_t tag) {
    MPI_Isend(message, length, MPI_BYTE, mpi.other, tag, MPI_COMM_WORLD,
              &mpi.open[mpi.open_count++]);
}

void library_post_receive(void *buffer, size_t length, uint64_t tag) {
    MPI_Irecv(buffer, length, MPI_BYTE, mpi.other, tag, MPI_COMM_WORLD,
              &mpi.open[mpi.open_count++]);
}

void library_poll(void) {
    int found;
    MPI_Iprobe(mpi.other, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

void library_drain(void) {
    /* MPI_Wait would yield the CPU between polls, which costs more than the message. */
    for (int next = 0, done; next < mpi.open_count; next += done != 0)
        MPI_Test(&mpi.open[next], &done, MPI_STATUS_IGNORE);
    mpi.open_count = 0;
}
