// libfabric's side of benches/instructions: libfabric_turns PROVIDER.
#include <err.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../peers/library.h"
#include "steps.h"

#define TAG 7

static void turn(void *context) {
    uint64_t number;
    (void)context;
    library_post_receive(&number, sizeof number, TAG);
    library_drain();
    number++;
    library_post_send(&number, sizeof number, TAG);
}

int main(int count, char **words) {
    int ends[2], status = 0;
    struct address own = {0}, other;
    uint64_t first = 0;
    if (count != 2 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends))
        errx(2, "usage: libfabric_turns PROVIDER");
    int rank = !fork(), socket = ends[rank];
    close(ends[!rank]);
    library_start(words[1], sizeof first, &own, MESSAGES);
    if (write(socket, &own, sizeof own) < 0 || read(socket, &other, sizeof other) != sizeof other)
        errx(1, "the other process has gone");
    library_connect(&other);
    library_post_send(&first, sizeof first, 0);
    library_post_receive(&first, sizeof first, 0);
    library_drain();
    if (rank == 1)
        library_post_send(&first, sizeof first, TAG);
    steps_run(rank, socket, turn, NULL);
    library_stop();
    close(socket);
    if (rank == 0)
        wait(&status);
    return status != 0;
}
