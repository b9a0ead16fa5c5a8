/* The ranks are forked, unless LAUNCHER names an mpiexec that the library needs. */
#define _GNU_SOURCE
#include "ranks.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static int zeroed_file(size_t size) {
    int file = memfd_create("board", 0);
    if (file < 0 || ftruncate(file, size))
        err(1, "cannot make the ranks' shared memory");
    return file;
}

#ifdef LAUNCHER
/* Becomes the launcher, which runs this program twice more. */
static int split(char **argv, size_t size, int *file) {
    const char *board = getenv("RANKS_BOARD"), *rank = getenv("PMI_RANK");
    if (board && rank) {
        *file = open(board, O_RDWR);
        return atoi(rank);
    }
    char path[PATH_MAX], *command[16] = {LAUNCHER, "-n", "2"};
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), zeroed_file(size));
    setenv("RANKS_BOARD", path, 1);
    for (size_t next = 3; *argv && next + 1 < sizeof command / sizeof command[0]; next++)
        command[next] = *argv++;
    execv(LAUNCHER, command);
    err(1, "cannot run %s", LAUNCHER);
}
#else
static int split(char **argv, size_t size, int *file) {
    (void)argv;
    *file = zeroed_file(size);
    for (int rank = 0; rank < 2; rank++) {
        pid_t child = fork();
        if (child < 0)
            err(1, "fork");
        if (child == 0)
            return rank;
    }
    for (int status; wait(&status) > 0;) {
        if (WIFSIGNALED(status))
            errx(1, "a rank died: %s", strsignal(WTERMSIG(status)));
        if (status)
            exit(1);
    }
    exit(0);
}
#endif

/* NAMESPACES="A B" puts each rank in a network namespace that `ip netns` made. */
static void enter_namespace(int rank) {
    char names[2][NAME_MAX + 1], path[PATH_MAX];
    const char *wanted = getenv("NAMESPACES");
    if (!wanted)
        return;
    if (sscanf(wanted, "%255s %255s", names[0], names[1]) != 2)
        errx(2, "NAMESPACES must hold two names");
    snprintf(path, sizeof path, "/run/netns/%s", names[rank]);
    if (setns(open(path, O_RDONLY), CLONE_NEWNET))
        err(1, "cannot enter %s", path);
}

int ranks_start(char **argv, const int cpus[2], size_t size, void **shared) {
    int file, rank = split(argv, size, &file);
    /* The parent leaves when one rank fails, and that stops the other's polling. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (*shared == MAP_FAILED)
        err(1, "cannot map the ranks' shared memory");

    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpus[rank], &only);
    if (sched_setaffinity(0, sizeof only, &only))
        err(1, "cannot run on CPU %d", cpus[rank]);
    enter_namespace(rank);
    return rank;
}
