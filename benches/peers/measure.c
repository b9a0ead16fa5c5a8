/* Times a library between two pinned, polling processes, and prints a line of JSON with the keys
 * that `tautline bench` uses. docs/comparison.md describes the method. */
#define _GNU_SOURCE
#include "library.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SAMPLES 15
#define PAGE 4096

/* The two ranks' meeting place, outside the library under test. */
static struct {
    struct address addresses[2];
    atomic_long rounds_per_sample;
    atomic_uint arrivals;
} *board;

static struct {
    const char *transport, *kind;
    size_t size;
    double seconds;
    bool streaming;
} test;

static bool leading;
static unsigned char *outgoing, *incoming;
static uint64_t serial;

/* Keeps polling if asked, since the other rank may still need an acknowledgement. */
static void meet(bool polling) {
    static unsigned expected;
    expected += 2;
    board->arrivals++;
    while (board->arrivals < expected) {
        if (polling)
            library_poll();
    }
}

static void number_outgoing(void) {
    serial++;
    memcpy(outgoing, &serial, sizeof serial);
    memcpy(outgoing + test.size - sizeof serial, &serial, sizeof serial);
}

static void verify_incoming(void) {
    uint64_t head, tail;
    memcpy(&head, incoming, sizeof head);
    memcpy(&tail, incoming + test.size - sizeof tail, sizeof tail);
    if (head != serial || tail != serial)
        errx(1, "a message of round %ju arrived damaged", (uintmax_t)serial);
}

/* The leader sends one message or a stream, and the follower answers once it has everything. */
static void run_round(void) {
    int count = test.streaming ? STREAM_DEPTH : 1;
    size_t answer = test.streaming ? sizeof serial : test.size;
    number_outgoing();
    if (leading) {
        library_post_receive(incoming, answer);
        while (count--)
            library_post_send(outgoing, test.size);
    } else {
        while (count--)
            library_post_receive(incoming, test.size);
        library_drain();
        library_post_send(outgoing, answer);
    }
    library_drain();
    if (!leading || !test.streaming)
        verify_incoming();
}

static double seconds_per_round(long rounds) {
    struct timespec begin, end;
    clock_gettime(CLOCK_MONOTONIC, &begin);
    for (long left = rounds; left > 0; left--)
        run_round();
    clock_gettime(CLOCK_MONOTONIC, &end);
    return ((end.tv_sec - begin.tv_sec) + (end.tv_nsec - begin.tv_nsec) / 1e9) / rounds;
}

/* Warms up with ever longer trials, and returns how many rounds fill one sample. */
static long calibrate(void) {
    double wanted = test.seconds / SAMPLES;
    seconds_per_round(2); /* Connecting is slow, and says nothing about what follows. */
    for (long trial = 4; !board->rounds_per_sample; trial *= 2) {
        double each = seconds_per_round(trial);
        if (leading && each * trial >= wanted / 2)
            board->rounds_per_sample = wanted / each + 1;
        meet(true);
    }
    return board->rounds_per_sample;
}

static int by_value(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return difference < 0 ? -1 : difference > 0;
}

static void report(double round_seconds) {
    double messages_per_second = STREAM_DEPTH / round_seconds;
    if (!test.streaming)
        printf("{\"latency_ns\": %g}\n", round_seconds / 2 * 1e9);
    else if (strcmp(test.kind, "rate") == 0)
        printf("{\"mmsg_per_s\": %g}\n", messages_per_second / 1e6);
    else
        printf("{\"gb_per_s\": %g}\n", messages_per_second * test.size / 1e9);
}

static unsigned char *touched_buffer(void) {
    void *buffer;
    if (posix_memalign(&buffer, PAGE, test.size))
        errx(1, "cannot allocate %zu bytes", test.size);
    return memset(buffer, 0xa5, test.size);
}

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

static void run_rank(int rank, int cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    if (sched_setaffinity(0, sizeof only, &only))
        err(1, "cannot run on CPU %d", cpu);
    enter_namespace(rank);
    leading = rank == 0;
    outgoing = touched_buffer();
    incoming = touched_buffer();

    library_start(test.transport, &board->addresses[rank]);
    meet(false);
    library_connect(&board->addresses[1 - rank]);
    meet(false);

    long rounds = calibrate();
    double samples[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++)
        samples[sample] = seconds_per_round(rounds);
    qsort(samples, SAMPLES, sizeof samples[0], by_value);
    meet(true);
    if (leading)
        report(samples[SAMPLES / 2]);
    library_stop();
}

int main(int argc, char **argv) {
    int cpus[2];
    if (argc != 6 || sscanf(argv[3], "%zu", &test.size) != 1 || test.size < sizeof serial ||
        sscanf(argv[4], "%d,%d", &cpus[0], &cpus[1]) != 2 ||
        sscanf(argv[5], "%lf", &test.seconds) != 1)
        errx(2, "usage: TRANSPORT lat|rate|bw BYTES CPU,CPU SECONDS, with 8 bytes or more");
    test.transport = argv[1];
    test.kind = argv[2];
    test.streaming = strcmp(test.kind, "lat") != 0;

    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        err(1, "mmap");
    for (int rank = 0; rank < 2; rank++) {
        pid_t child = fork();
        if (child < 0)
            err(1, "fork");
        if (child == 0) {
            /* The parent leaves when one rank fails, and that stops the other's polling. */
            prctl(PR_SET_PDEATHSIG, SIGTERM);
            run_rank(rank, cpus[rank]);
            return 0;
        }
    }
    for (int status; wait(&status) > 0;) {
        if (WIFSIGNALED(status))
            errx(1, "a rank died: %s", strsignal(WTERMSIG(status)));
        if (status)
            return 1;
    }
    return 0;
}
