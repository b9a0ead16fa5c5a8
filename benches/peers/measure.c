/* Times a library between two pinned, polling processes, and prints a line of JSON with the keys
 * that `tautline bench` uses. docs/performance.md describes the method. */
#include "ranks.h"
#include "rounds.h"

#include <err.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAMPLES 15
/* What a test that overruns its time still has to take. */
#define MIN_SAMPLES 3
#define MAX_SINGLE_ROUNDS (1L << 20)

/* The two ranks' meeting place, outside the library under test. */
static struct {
    struct address addresses[2];
    atomic_long rounds;
    atomic_uint arrivals;
} *board;

static struct {
    size_t size;
    double seconds;
    const struct kind *kind;
} test;

static bool leading;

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

/* Both ranks get the leader's number. */
static long agree(long rounds) {
    if (leading)
        board->rounds = rounds;
    meet(true);
    rounds = board->rounds;
    meet(true);
    return rounds;
}

/* The time of a round: all of it, and the part that counts. */
struct times {
    double whole, counted;
};

static double counted(int64_t given, int64_t whole) { return given > 0 ? given : whole + given; }

static struct times time_rounds(long rounds) {
    rounds_restart();
    int64_t begin = now_ns(), given = 0;
    for (long left = rounds; left > 0; left--)
        given += test.kind->round();
    int64_t whole = now_ns() - begin;
    return (struct times){(double)whole / rounds, counted(given, whole) / rounds};
}

/* Runs ever longer trials for about `ns`, and returns the fastest one's time for a round. */
static double warm_up(double ns) {
    time_rounds(1); /* Connecting is slow, and says nothing about what follows. */
    int64_t begin = now_ns();
    double fastest = time_rounds(2).whole;
    for (long trial = 4; agree(now_ns() - begin < ns); trial *= 2) {
        double each = time_rounds(trial).whole;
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
        samples[count++] = time_rounds(rounds).counted;
    while (count < SAMPLES && agree(count < MIN_SAMPLES || now_ns() - begin < 1.25 * ns));
    qsort(samples, count, sizeof samples[0], by_value);
    return samples[count / 2];
}

/* Times single rounds for about `ns`, each with one reading of the clock, and prints the result. */
static void report_latency(double ns, double estimate, double round_ns) {
    long count = agree(ns / estimate + 1);
    count = count < MAX_SINGLE_ROUNDS ? count : MAX_SINGLE_ROUNDS;
    static double halves[MAX_SINGLE_ROUNDS];
    /* No page may fault in while the clock runs. */
    memset(halves, 0xff, count * sizeof halves[0]);
    meet(true);
    if (!leading) {
        time_rounds(count);
        return;
    }
    rounds_restart();
    int64_t last = now_ns();
    for (long index = 0; index < count; index++) {
        int64_t given = test.kind->round(), now = now_ns();
        halves[index] = counted(given, now - last) / 2;
        last = now;
    }
    qsort(halves, count, sizeof halves[0], by_value);
    printf("{\"latency_ns\": %g, \"p50_ns\": %g, \"p99_ns\": %g, \"p999_ns\": %g}\n", round_ns / 2,
           halves[count / 2], halves[count * 99 / 100], halves[count * 999 / 1000]);
}

/* Divides the time as `tautline bench` does. */
static void measure(void) {
    double ns = test.seconds * 1e9, estimate = warm_up(ns / 20);
    if (test.kind->figure == LATENCY) {
        double sampling = strcmp(test.kind->name, "feed") ? 0.2 : 0.7;
        report_latency(sampling * ns, estimate, median_round((0.9 - sampling) * ns, estimate));
        return;
    }
    double message_ns = median_round(0.9 * ns, estimate) / rounds_messages();
    if (leading && test.kind->figure == THROUGHPUT)
        printf("{\"mmsg_per_s\": %g, \"gb_per_s\": %g}\n", 1e3 / message_ns, test.size / message_ns);
    else if (leading)
        printf("{\"message_ns\": %g}\n", message_ns);
}

int main(int argc, char **argv) {
    int cpus[2];
    if (argc < 6 || sscanf(argv[3], "%zu", &test.size) != 1 || test.size < sizeof(uint64_t) ||
        sscanf(argv[4], "%d,%d", &cpus[0], &cpus[1]) != 2 ||
        sscanf(argv[5], "%lf", &test.seconds) != 1)
        errx(2, "usage: TRANSPORT KIND BYTES CPU,CPU SECONDS [--alloc], with 8 bytes or more");

    void *shared;
    int rank = ranks_start(argv, cpus, sizeof *board, &shared);
    board = shared;
    leading = rank == 0;
    test.kind = rounds_prepare(argv[2], test.size, leading);

    library_start(argv[1], test.size, &board->addresses[rank], test.kind->needs);
    meet(false);
    library_connect(&board->addresses[1 - rank]);
    meet(false);
    if (test.kind->needs != MESSAGES) {
        rounds_open_window(argc > 6, &board->addresses[rank]);
        meet(true);
        library_reach_window(&board->addresses[1 - rank]);
    }
    measure();
    meet(true);
    library_stop();
    return 0;
}
