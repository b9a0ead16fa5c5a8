/* Times a library between two pinned, polling processes, and prints a line of JSON with the keys
 * that `tautline bench` uses. docs/performance.md describes the method. */
#include "library.h"
#include "ranks.h"

#include <err.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SAMPLES 15
/* What a test that overruns its time still has to take. */
#define MIN_SAMPLES 3
#define MAX_SINGLE_ROUNDS (1L << 20)
#define PAGE 4096

/* The two ranks' meeting place, outside the library under test. */
static struct {
    struct address addresses[2];
    atomic_long rounds;
    atomic_uint arrivals;
} *board;

static struct {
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

/* Both ranks get the leader's number. */
static long agree(long rounds) {
    if (leading)
        board->rounds = rounds;
    meet(true);
    rounds = board->rounds;
    meet(true);
    return rounds;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static double ns_per_round(long rounds) {
    int64_t begin = now_ns();
    for (long left = rounds; left > 0; left--)
        run_round();
    return (double)(now_ns() - begin) / rounds;
}

/* Runs ever longer trials for about `ns`, and returns the fastest one's time for a round. */
static double warm_up(double ns) {
    ns_per_round(1); /* Connecting is slow, and says nothing about what follows. */
    int64_t begin = now_ns();
    double fastest = ns_per_round(1);
    for (long trial = 2; agree(now_ns() - begin < ns); trial *= 2) {
        double each = ns_per_round(trial);
        fastest = each < fastest ? each : fastest;
    }
    return fastest;
}

static int by_value(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return difference < 0 ? -1 : difference > 0;
}

/* The median time of a round, over samples that take about `ns` together. */
static double median_round(double ns, double estimate) {
    double samples[SAMPLES];
    long rounds = agree(ns / SAMPLES / estimate + 1);
    int64_t begin = now_ns();
    int count = 0;
    do
        samples[count++] = ns_per_round(rounds);
    while (count < SAMPLES && agree(count < MIN_SAMPLES || now_ns() - begin < 1.25 * ns));
    qsort(samples, count, sizeof samples[0], by_value);
    return samples[count / 2];
}

/* Times single rounds for about `ns`, each with one reading of the clock, and prints the result. */
static void report_latency(double ns, double round_ns) {
    long count = agree(ns / round_ns + 1);
    count = count < MAX_SINGLE_ROUNDS ? count : MAX_SINGLE_ROUNDS;
    static double halves[MAX_SINGLE_ROUNDS];
    /* No page may fault in while the clock runs. */
    memset(halves, 0xff, count * sizeof halves[0]);
    meet(true);
    if (!leading) {
        ns_per_round(count);
        return;
    }
    int64_t last = now_ns();
    for (long index = 0; index < count; index++) {
        run_round();
        int64_t now = now_ns();
        halves[index] = (now - last) / 2.0;
        last = now;
    }
    qsort(halves, count, sizeof halves[0], by_value);
    printf("{\"latency_ns\": %g, \"p50_ns\": %g, \"p99_ns\": %g, \"p999_ns\": %g}\n", round_ns / 2,
           halves[count / 2], halves[count * 99 / 100], halves[count * 999 / 1000]);
}

/* Divides the time as `tautline bench` does. */
static void measure(void) {
    double ns = test.seconds * 1e9, estimate = warm_up(ns / 20);
    if (!test.streaming) {
        report_latency(0.2 * ns, median_round(0.7 * ns, estimate));
        return;
    }
    double messages_per_ns = STREAM_DEPTH / median_round(0.9 * ns, estimate);
    if (leading)
        printf("{\"mmsg_per_s\": %g, \"gb_per_s\": %g}\n", messages_per_ns * 1e3,
               messages_per_ns * test.size);
}

static unsigned char *touched_buffer(void) {
    void *buffer;
    if (posix_memalign(&buffer, PAGE, test.size))
        errx(1, "cannot allocate %zu bytes", test.size);
    return memset(buffer, 0xa5, test.size);
}

int main(int argc, char **argv) {
    int cpus[2];
    if (argc != 6 || sscanf(argv[3], "%zu", &test.size) != 1 || test.size < sizeof serial ||
        sscanf(argv[4], "%d,%d", &cpus[0], &cpus[1]) != 2 ||
        sscanf(argv[5], "%lf", &test.seconds) != 1)
        errx(2, "usage: TRANSPORT lat|rate|bw BYTES CPU,CPU SECONDS, with 8 bytes or more");
    test.streaming = strcmp(argv[2], "lat") != 0;

    void *shared;
    int rank = ranks_start(argv, cpus, sizeof *board, &shared);
    board = shared;
    leading = rank == 0;
    outgoing = touched_buffer();
    incoming = touched_buffer();

    library_start(argv[1], test.size, &board->addresses[rank]);
    meet(false);
    library_connect(&board->addresses[1 - rank]);
    meet(false);
    measure();
    meet(true);
    library_stop();
    return 0;
}
