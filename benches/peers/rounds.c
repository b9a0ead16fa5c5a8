#include "rounds.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define PAGE 4096
#define LINE 64
/* The most that a window takes when each of its messages has a buffer. */
#define WINDOW_BYTES (16 << 20)
/* Messages are cut from so much noise. */
#define PERIOD 65521
#define MOST_WORK_NS 1000
#define FEED_GAP_NS 25000
#define AWAY_NS 2000000

enum { DATA = 1, SIGNAL, SHUFFLED };

static const struct kind *kind;
static size_t size, stride;
static int window;
static bool leading;
static unsigned char *outgoing, *incoming, noise[2 * PERIOD];
static uint64_t serial;
static int64_t due;

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void compute_until(int64_t end) {
    while (now_ns() < end) {
    }
}

static void damaged(void) { errx(1, "a message of round %ju arrived damaged", (uintmax_t)serial); }

static void number_outgoing(void) {
    serial++;
    memcpy(outgoing, &serial, sizeof serial);
    memcpy(outgoing + size - sizeof serial, &serial, sizeof serial);
}

static void verify_ends(void) {
    if (memcmp(incoming, &serial, sizeof serial) ||
        memcmp(incoming + size - sizeof serial, &serial, sizeof serial))
        damaged();
}

/* The leader sends some messages, and the follower answers once it has them all. */
static void ends_only(int count, size_t answer) {
    number_outgoing();
    if (leading) {
        library_post_receive(incoming, answer, DATA);
        while (count--)
            library_post_send(outgoing, size, DATA);
    } else {
        while (count--)
            library_post_receive(incoming, size, DATA);
        library_drain();
        library_post_send(outgoing, answer, DATA);
    }
    library_drain();
    if (!leading || answer == size)
        verify_ends();
}

static int64_t lat(void) { return ends_only(1, size), 0; }
static int64_t rate(void) { return ends_only(STREAM_DEPTH, sizeof serial), 0; }

static uint64_t seed(int index) { return serial * STREAM_DEPTH + index; }
static uint64_t draw(int index) { return seed(index) * UINT64_C(0x9e3779b97f4a7c15) >> 32; }
static const unsigned char *pattern(int index) { return noise + seed(index) * 257 % PERIOD; }
static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void *written(int index, size_t length) {
    unsigned char *message = outgoing + index * stride;
    for (size_t at = 0; at < length; at += PERIOD)
        memcpy(message + at, pattern(index), least(length - at, PERIOD));
    return message;
}

static void read_all(int index, size_t length) {
    for (size_t at = 0; at < length; at += PERIOD)
        if (memcmp(incoming + index * stride + at, pattern(index), least(length - at, PERIOD)))
            damaged();
}

static void post_signal(bool sends) {
    static uint64_t word;
    sends ? library_post_send(&word, sizeof word, SIGNAL)
          : library_post_receive(&word, sizeof word, SIGNAL);
}

static void signal_and_drain(bool sends) {
    post_signal(sends);
    library_drain();
}

/* One message each way. This rank's leaves after `work_ns`, and not before `start`. */
static void take_turns(int64_t work_ns, int64_t start) {
    library_post_receive(incoming, size, DATA);
    if (!leading) {
        library_drain();
        read_all(0, size);
    }
    if (work_ns >= 0 || start)
        compute_until(start ? start : now_ns() + work_ns);
    library_post_send(written(0, size), size, DATA);
    library_drain();
    if (leading)
        read_all(0, size);
}

static int64_t call(void) {
    serial++;
    take_turns(draw(leading) % MOST_WORK_NS, 0);
    return -(int64_t)(draw(0) % MOST_WORK_NS + draw(1) % MOST_WORK_NS);
}

static int64_t feed(void) {
    serial++;
    int64_t start = !leading ? 0 : due ? due : now_ns();
    due = start + FEED_GAP_NS;
    take_turns(-1, start);
    return leading ? now_ns() - start : 0;
}

static int64_t halo(void) {
    serial++;
    library_post_receive(incoming, size, DATA);
    library_post_send(written(0, size), size, DATA);
    library_drain();
    return read_all(0, size), 0;
}

static int64_t overlap(void) {
    serial++;
    if (!leading) {
        written(0, size);
        signal_and_drain(true);
        signal_and_drain(false);
        library_post_send(outgoing, size, DATA);
        compute_until(now_ns() + AWAY_NS);
        return library_drain(), 0;
    }
    signal_and_drain(false);
    int64_t start = now_ns();
    library_post_receive(incoming, size, DATA);
    signal_and_drain(true);
    int64_t took = now_ns() - start;
    return read_all(0, size), took;
}

enum manner { IN_ORDER, MIXED, LATE, REORDERED };

static size_t length_of(int index, enum manner manner) {
    size_t most = manner == MIXED ? size >> draw(index) % 12 : 0;
    return manner == MIXED ? 1 + (draw(index) >> 4) % (most ? most : 1) : size;
}

static int reordered(int turn) {
    static const int primes[] = {71, 83, 101, 109};
    return turn * primes[serial % 4] % window;
}

static int64_t stream(enum manner manner) {
    serial++;
    if (!leading && manner == LATE)
        signal_and_drain(false);
    for (int turn = 0; turn < window; turn++) {
        int index = !leading && manner == REORDERED ? reordered(turn) : turn;
        uint64_t tag = manner == REORDERED ? SHUFFLED + index : DATA;
        size_t length = length_of(index, manner);
        leading ? library_post_send(written(index, length), length, tag)
                : library_post_receive(incoming + index * stride, length, tag);
    }
    if (leading && manner == LATE)
        post_signal(true);
    library_drain();
    for (int index = 0; !leading && index < window; index++)
        read_all(index, length_of(index, manner));
    return signal_and_drain(!leading), 0;
}

static int64_t bw(void) { return stream(IN_ORDER); }
static int64_t mixed(void) { return stream(MIXED); }
static int64_t late(void) { return stream(LATE); }
static int64_t shuffled(void) { return stream(REORDERED); }

static int64_t put(void) {
    serial++;
    for (int turn = 0; leading && turn < window; turn++)
        library_post_put(written(reordered(turn), size), size, reordered(turn) * stride);
    library_drain();
    signal_and_drain(leading);
    for (int index = 0; !leading && index < window; index++)
        read_all(index, size);
    return signal_and_drain(!leading), 0;
}

static int64_t get(void) {
    if (!leading)
        return 0;
    /* What the last round read must not pass for this one's. */
    memset(incoming, 0, sizeof serial);
    memset(incoming + size - sizeof serial, 0, sizeof serial);
    library_post_get(incoming, size);
    library_drain();
    return read_all(0, size), 0;
}

static int64_t add(void) {
    uint64_t earlier;
    if (!leading)
        return 0;
    library_post_increment(&earlier);
    library_drain();
    if (earlier != serial++)
        damaged();
    return 0;
}

static const struct kind kinds[] = {
    {"lat", lat, LATENCY, TWO, MESSAGES},
    {"rate", rate, THROUGHPUT, SHARED_WINDOW, MESSAGES},
    {"bw", bw, THROUGHPUT, WINDOW, MESSAGES},
    {"call", call, MESSAGE_TIME, TWO, MESSAGES},
    {"feed", feed, LATENCY, TWO, MESSAGES},
    {"halo", halo, MESSAGE_TIME, ONE, MESSAGES},
    {"overlap", overlap, MESSAGE_TIME, ONE, MESSAGES},
    {"mixed", mixed, MESSAGE_TIME, WINDOW, MESSAGES},
    {"late", late, MESSAGE_TIME, WINDOW, MESSAGES},
    {"shuffled", shuffled, MESSAGE_TIME, WINDOW, MESSAGES},
    {"put", put, MESSAGE_TIME, WINDOW, ONE_SIDED},
    {"get", get, MESSAGE_TIME, ONE, ONE_SIDED},
    {"add", add, MESSAGE_TIME, ONE, ATOMICS},
};

static size_t buffer_bytes(void) { return (window - 1) * stride + size; }

static unsigned char *touched_buffer(void) {
    void *buffer;
    if (posix_memalign(&buffer, PAGE, buffer_bytes()))
        errx(1, "cannot allocate %zu bytes", buffer_bytes());
    return memset(buffer, 0xa5, buffer_bytes());
}

const struct kind *rounds_prepare(const char *name, size_t length, bool leads) {
    for (size_t index = 0; index < sizeof kinds / sizeof kinds[0]; index++)
        kind = strcmp(kinds[index].name, name) ? kind : &kinds[index];
    if (!kind || (kind->needs != MESSAGES && !library_open_window))
        errx(2, "this client has no test named %s", name);
    size = length;
    leading = leads;
    stride = (size + LINE - 1) / LINE * LINE;
    window = kind->messages == WINDOW && size <= WINDOW_BYTES ? least(WINDOW_BYTES / size, STREAM_DEPTH) : 1;
    outgoing = touched_buffer();
    incoming = touched_buffer();
    for (size_t at = 0; at < PERIOD; at++)
        noise[at] = noise[at + PERIOD] = random();
    return kind;
}

void rounds_open_window(bool allocates, struct address *own) {
    incoming = library_open_window(allocates ? NULL : incoming, buffer_bytes(), own);
    memset(incoming, 0, buffer_bytes());
    if (kind->round == get)
        memcpy(incoming, written(0, size), size);
}

int rounds_messages(void) {
    return kind->messages == TWO ? 2 : kind->messages == SHARED_WINDOW ? STREAM_DEPTH : window;
}

void rounds_restart(void) { due = 0; }
