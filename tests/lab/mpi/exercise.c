/* An MPI program that checks every byte of point-to-point, collective and one-sided traffic.
 * With the argument `die`, the last rank is killed while the others wait for it. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                   \
    do {                                                                                   \
        if (!(condition)) {                                                                \
            fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition);         \
            MPI_Abort(WORLD, 3);                                                           \
        }                                                                                  \
    } while (0)
#define WORLD MPI_COMM_WORLD
#define LONGEST (3 << 20)

static const int lengths[] = {0, 1, 49, 8192, 8193, 40000, 300000, LONGEST};
static const int length_count = sizeof lengths / sizeof *lengths;
static int rank, size, left, right;
static unsigned char out[LONGEST], in[LONGEST];

static void fill(unsigned char *bytes, int len, int seed) {
    for (int at = 0; at < len; at++)
        bytes[at] = (unsigned char)(at % 251 + seed);
}

static int holds(const unsigned char *bytes, int len, int seed) {
    for (int at = 0; at < len; at++)
        if (bytes[at] != (unsigned char)(at % 251 + seed))
            return 0;
    return 1;
}

static int count_of(const MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}

static void point_to_point(int len) {
    MPI_Request request;
    MPI_Status status;
    MPI_Message message;
    for (int way = 0; way < 4; way++) {
        fill(out, len, rank + way);
        (way == 1 ? MPI_Issend : MPI_Isend)(out, len, MPI_BYTE, right, way, WORLD, &request);
        if (way == 2) {
            MPI_Probe(left, MPI_ANY_TAG, WORLD, &status);
            CHECK(count_of(&status) == len && status.MPI_TAG == way);
        }
        if (way == 3) {
            MPI_Mprobe(MPI_ANY_SOURCE, way, WORLD, &message, &status);
            MPI_Mrecv(in, len, MPI_BYTE, &message, &status);
        } else {
            MPI_Recv(in, LONGEST, MPI_BYTE, way ? left : MPI_ANY_SOURCE, way, WORLD, &status);
        }
        CHECK(status.MPI_SOURCE == left && count_of(&status) == len && holds(in, len, left + way));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
}

/* More than the engine holds by default, all sent before the first is received. */
static void many_unexpected(void) {
    enum { COUNT = 1500, LEN = 8000 };
    static MPI_Request requests[COUNT];
    fill(out, LEN, rank);
    for (int tag = 0; tag < COUNT; tag++)
        MPI_Isend(out, LEN, MPI_BYTE, right, tag, WORLD, &requests[tag]);
    for (int tag = COUNT - 1; tag >= 0; tag--)
        MPI_Recv(in, LEN, MPI_BYTE, left, tag, WORLD, MPI_STATUS_IGNORE);
    CHECK(holds(in, LEN, left));
    for (int tag = 0; tag < COUNT; tag++)
        MPI_Wait(&requests[tag], MPI_STATUS_IGNORE);
}

static void cancel_and_truncate(void) {
    MPI_Request request;
    MPI_Status status;
    int cancelled, class;
    MPI_Irecv(in, 8, MPI_BYTE, left, 9999, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, 100, MPI_BYTE, right, 1, WORLD, &request);
    MPI_Error_class(MPI_Recv(in, 10, MPI_BYTE, left, 1, WORLD, &status), &class);
    CHECK(class == MPI_ERR_TRUNCATE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void collectives(int len) {
    int share = len / size;
    fill(in, len, rank);
    MPI_Bcast(in, len, MPI_BYTE, size - 1, WORLD);
    CHECK(holds(in, len, size - 1));
    for (int to = 0; to < size; to++)
        fill(out + to * share, share, rank * size + to);
    MPI_Alltoall(out, share, MPI_BYTE, in, share, MPI_BYTE, WORLD);
    for (int from = 0; from < size; from++)
        CHECK(holds(in + from * share, share, from * size + rank));
    memset(out, 1 << rank, len);
    MPI_Allreduce(out, in, len, MPI_BYTE, MPI_BOR, WORLD);
    for (int at = 0; at < len; at++)
        CHECK(in[at] == (1 << size) - 1);
}

static void one_sided(void) {
    static unsigned char exposed[LONGEST];
    MPI_Win window;
    MPI_Win_create(exposed, LONGEST, 1, MPI_INFO_NULL, WORLD, &window);
    for (int at = 0; at < length_count; at++) {
        int len = lengths[at];
        fill(out, len, rank + at);
        MPI_Win_fence(0, window);
        MPI_Put(out, len, MPI_BYTE, right, 0, len, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(exposed, len, left + at));
        memset(in, 0, len);
        MPI_Get(in, len, MPI_BYTE, right, 0, len, MPI_BYTE, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        CHECK(holds(in, len, rank + at));
    }
    MPI_Win_free(&window);

    enum { ROUNDS = 50 };
    static struct { long count; double sum; } cells;
    long one = 1, before, total = (long)ROUNDS * size;
    double half = 0.5;
    MPI_Win_create(&cells, sizeof cells, 8, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Accumulate(&half, 1, MPI_DOUBLE, 0, 1, 1, MPI_DOUBLE, MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(before >= round && before < total);
    }
    MPI_Barrier(WORLD);
#if OMPI_MAJOR_VERSION == 4
    /* Its target waits for its own lock if another rank unlocks while it answers a swap. */
    for (int turn = 0; turn < size; turn++) {
        if (turn == rank) {
            MPI_Compare_and_swap(&one, &total, &before, MPI_LONG, 0, 0, window);
            MPI_Win_flush(0, window);
        }
        MPI_Barrier(WORLD);
    }
#else
    MPI_Compare_and_swap(&one, &total, &before, MPI_LONG, 0, 0, window);
#endif
    MPI_Win_unlock_all(window);
    int won = before == total, winners;
    MPI_Allreduce(&won, &winners, 1, MPI_INT, MPI_SUM, WORLD);
    MPI_Win_free(&window);
    CHECK(winners == 1 && (rank != 0 || (cells.count == 1 && cells.sum == half * total)));
}

static void matched_receive_with_gaps(void) {
    int sent[8] = {[0] = rank + 1, [4] = rank + 2}, got[8] = {0};
    MPI_Datatype strided;
    MPI_Message message;
    MPI_Request request;
    MPI_Type_vector(2, 1, 4, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Isend(sent, 1, strided, right, 0, WORLD, &request);
    MPI_Mprobe(left, 0, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(got, 1, strided, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&strided);
    CHECK(got[0] == left + 1 && got[4] == left + 2);
}

/* Every rank adds a vector to rank 0's, which is attached after the window is made. */
static void dynamic_window(void) {
    enum { COUNT = 5000 };
    static double sums[COUNT], mine[COUNT];
    MPI_Aint at;
    MPI_Win window;
    for (int index = 0; index < COUNT; index++)
        mine[index] = index + 0.5;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, sums, sizeof sums);
    MPI_Get_address(sums, &at);
    MPI_Bcast(&at, 1, MPI_AINT, 0, WORLD);
    MPI_Win_fence(0, window);
    MPI_Accumulate(mine, COUNT, MPI_DOUBLE, 0, at, COUNT, MPI_DOUBLE, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Get(mine, COUNT, MPI_DOUBLE, 0, at, COUNT, MPI_DOUBLE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    MPI_Win_detach(window, sums);
    MPI_Win_free(&window);
    for (int index = 0; index < COUNT; index++)
        CHECK(mine[index] == size * (index + 0.5));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
    if (argc > 1 && !strcmp(argv[1], "die")) {
        collectives(1000);
        if (rank == size - 1) {
            puts("dying");
            fflush(stdout);
            raise(SIGKILL);
        }
        MPI_Recv(in, 1, MPI_BYTE, size - 1, 0, WORLD, MPI_STATUS_IGNORE);
    }
    if (argc > 1 && !strcmp(argv[1], "hang")) {
        collectives(1000);
        MPI_Recv(in, 1, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
    }
    for (int at = 0; at < length_count; at++) {
        point_to_point(lengths[at]);
        collectives(lengths[at]);
    }
    many_unexpected();
    cancel_and_truncate();
    if (argc == 1 || strcmp(argv[1], "no-matched-receive"))
        matched_receive_with_gaps();
    one_sided();
    dynamic_window();
    MPI_Finalize();
    printf("rank %d passed\n", rank);
    return 0;
}
