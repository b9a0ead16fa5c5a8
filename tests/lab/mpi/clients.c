/* Checks what particular clients need of the plug-in beyond the usual: Intel MPI, OpenSHMEM, Mercury
 * and others. With TAUTLINE_OFI_NAME=tcp, the same cases run on socket addresses. */
#include <arpa/inet.h>
#include <math.h>
#include <sys/mman.h>

#include "sides.h"

#define BOTH (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define MR_BASIC 1

static const char *stand_in;

static int ask_for(uint64_t caps, int mr_mode, struct fi_info **answer) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_TAGGED | FI_RMA | FI_ATOMIC | caps;
    hints->domain_attr->mr_mode = mr_mode;
    hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
    hints->fabric_attr->prov_name = strdup(stand_in ? stand_in : "tautline");
    if (stand_in) {
        hints->addr_format = FI_SOCKADDR_IN;
        hints->ep_attr->protocol = FI_PROTO_XNET;
    }
    int status = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, answer);
    fi_freeinfo(hints);
    return status;
}

static struct fid_mr *expose(void *start, size_t len, uint64_t key) {
    struct fid_mr *region;
    OK(fi_mr_reg(domain, start, len, BOTH, 0, key, 0, &region, NULL));
    return region;
}

/* An endpoint in a domain of its own, which nothing polls while the others are. */
struct stranger {
    struct fid_domain *domain;
    struct fid_av *av;
    struct side side;
    fi_addr_t address;
};

static struct stranger open_stranger(struct fi_info *with) {
    struct stranger own = {domain, av, a, 0}, other;
    char name[64];
    OK(fi_domain(fabric, with, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    other = (struct stranger){domain, av, open_side(with, FI_CQ_FORMAT_TAGGED, 0), 0};
    OK(fi_getname(&other.side.ep->fid, name, &(size_t){sizeof name}));
    domain = own.domain;
    av = own.av;
    CHECK(fi_av_insert(av, name, 1, &other.address, 0, NULL) == 1);
    return other;
}

static void close_stranger(struct stranger other) {
    struct fid_av *own = av;
    av = other.av;
    close_side(other.side);
    av = own;
    OK(fi_close(&other.av->fid));
    OK(fi_close(&other.domain->fid));
}

/* C's own arithmetic says what each operation must give. The cells on either side must not change. */
#define EVERY_OPERATION(type, datatype, bitwise)                                                                    \
    for (int op = FI_MIN; op <= FI_MSWAP; op++)                                                                     \
        for (size_t count = 1; count <= 5; count += 4) {                                                            \
            const type was[] = {7, -3, 0, 100, 5, -3, 7}, with[] = {2, 9, -100, 0, -3}, like[] = {-3, 4, 100, 2, 1}; \
            type before[5] = {0}, *cells = memcpy(in, was, sizeof was);                                             \
            int is_bitwise = op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;                      \
            size_t most = 0;                                                                                        \
            int valid = (op >= FI_CSWAP ? fi_compare_atomicvalid : fi_fetch_atomicvalid)(a.ep, datatype, op, &most); \
            CHECK(is_bitwise && !bitwise ? valid == -FI_EOPNOTSUPP : valid == 0 && most * sizeof(type) == 8192);    \
            if (valid)                                                                                              \
                continue;                                                                                           \
            POST(op >= FI_CSWAP ? fi_compare_atomic(a.ep, with, count, NULL, like, NULL, before, NULL, b.address,   \
                                                    sizeof(type), 1, datatype, op, &first)                          \
                                : fi_fetch_atomic(a.ep, with, count, NULL, before, NULL, b.address, sizeof(type),   \
                                                  1, datatype, op, &first));                                        \
            CHECK(next(a).flags == (FI_ATOMIC | FI_READ) && cells[0] == was[0] && cells[count + 1] == was[count + 1]); \
            for (size_t at = 0; at < count; at++) {                                                                 \
                const type v = was[at + 1], n = with[at], c = like[at];                                             \
                const int64_t x = bitwise ? (int64_t)v : 0, y = bitwise ? (int64_t)n : 0, m = bitwise ? (int64_t)c : 0; \
                const type after[] = {n < v ? n : v, n > v ? n : v, v + n, 1u * v * n, v || n, v && n, x | y, x & y, \
                                      !v != !n, x ^ y, v, n, c == v ? n : v, c != v ? n : v, c <= v ? n : v,        \
                                      c < v ? n : v, c >= v ? n : v, c > v ? n : v, (y & m) | (x & ~m)};            \
                CHECK(before[at] == v && cells[at + 1] == after[op]);                                               \
            }                                                                                                       \
        }

static void every_atomic_on_every_type(void) {
    struct fid_mr *region = expose(in, 64, 1);
    EVERY_OPERATION(int8_t, FI_INT8, 1)
    EVERY_OPERATION(uint8_t, FI_UINT8, 1)
    EVERY_OPERATION(int16_t, FI_INT16, 1)
    EVERY_OPERATION(uint16_t, FI_UINT16, 1)
    EVERY_OPERATION(int32_t, FI_INT32, 1)
    EVERY_OPERATION(uint32_t, FI_UINT32, 1)
    EVERY_OPERATION(int64_t, FI_INT64, 1)
    EVERY_OPERATION(uint64_t, FI_UINT64, 1)
    EVERY_OPERATION(float, FI_FLOAT, 0)
    EVERY_OPERATION(double, FI_DOUBLE, 0)
    OK(fi_close(&region->fid));
}

static void atomics_in_pieces_and_at_their_limits(void) {
    static double cells[1025], ones[1025], before[1024];
    struct fid_mr *region = expose(cells, sizeof cells, 1);
    for (int at = 0; at < 1025; at++)
        cells[at] = at, ones[at] = 1;
    struct fi_ioc from[] = {{ones, 1000}, {ones, 24}}, to[] = {{before + 1000, 24}, {before, 1000}};
    POST(fi_fetch_atomicv(a.ep, from, NULL, 2, to, NULL, 2, b.address, 8, 1, FI_DOUBLE, FI_SUM, &first));
    CHECK(next(a).op_context == &first && cells[1024] == 1025 && before[1000] == 1 && before[999] == 1024);
    CHECK(fi_atomic(a.ep, ones, 1025, NULL, b.address, 0, 1, FI_DOUBLE, FI_SUM, NULL) == -FI_EMSGSIZE);
    OK(fi_atomic(a.ep, ones, 1024, NULL, b.address, 16, 1, FI_DOUBLE, FI_SUM, &first));
    CHECK(next_error(a).err == FI_EACCES && cells[2] == 3);
    OK(fi_atomic(a.ep, ones, 1, NULL, b.address, 0, 2, FI_DOUBLE, FI_SUM, &first));
    CHECK(next_error(a).err == FI_EACCES);
    OK(fi_atomic(a.ep, &(double){NAN}, 1, NULL, b.address, 0, 1, FI_DOUBLE, FI_MIN, &first));
    CHECK(next(a).flags == (FI_ATOMIC | FI_WRITE) && cells[0] == 0);
    OK(fi_close(&region->fid));
}

/* The engine has the sum and not the product, and the two do not commute. */
static void atomics_of_both_kinds_keep_their_order(void) {
    uint64_t cell = 1, expected = 1, three = 3, before;
    struct fid_mr *region = expose(&cell, 8, 1);
    for (int at = 0; at < 3000; at++) {
        int op = at % 7 < 4 ? FI_SUM : FI_PROD;
        POST(fi_inject_atomic(a.ep, &three, 1, b.address, 0, 1, FI_UINT64, op));
        expected = op == FI_SUM ? expected + 3 : expected * 3;
        if (at % 14 == 13)
            OK(fi_cntr_wait(a.counter, at + 1, PATIENCE));
    }
    POST(fi_fetch_atomic(a.ep, NULL, 1, NULL, &before, NULL, b.address, 0, 1, FI_UINT64, FI_ATOMIC_READ, &first));
    CHECK(next(a).op_context == &first && before == expected);
    OK(fi_close(&region->fid));
}

static void the_whole_address_space(void) {
    const size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct fid_mr *region = expose(NULL, UINTPTR_MAX, 1);
    OK(mprotect(pages + page, page, PROT_READ));
    OK(mprotect(pages + 2 * page, page, PROT_NONE));
    POST(fi_write(a.ep, out, sizeof out, NULL, b.address, (uintptr_t)in, 1, &first));
    CHECK(next(a).op_context == &first && !memcmp(in, out, sizeof in));
    OK(fi_read(a.ep, in, 2 * page, NULL, b.address, (uintptr_t)pages, 1, &first));
    CHECK(next(a).op_context == &first && in[2 * page - 1] == 0);

    const uint64_t bad[] = {0, 8, (uintptr_t)pages + 2 * page - 8, 1ULL << 62, UINT64_MAX - 7};
    for (size_t at = 0; at < sizeof bad / sizeof *bad; at++) {
        OK(fi_read(a.ep, in, 16, NULL, b.address, bad[at], 1, &first));
        OK(fi_write(a.ep, out, 16, NULL, b.address, bad[at], 1, &first));
        OK(fi_atomic(a.ep, out, 1, NULL, b.address, bad[at], 1, FI_UINT64, FI_SUM, &first));
        OK(fi_atomic(a.ep, out, 2, NULL, b.address, bad[at], 1, FI_UINT64, FI_SUM, &first));
        for (int each = 0; each < 4; each++)
            CHECK(next_error(a).err == FI_EACCES);
    }
    OK(fi_write(a.ep, out, page + 1, NULL, b.address, (uintptr_t)pages, 1, &first));
    CHECK(next_error(a).err == FI_EACCES && pages[0] == 0);
    OK(fi_close(&region->fid));
    OK(munmap(pages, 3 * page));
}

static void regions_with_chosen_keys(void) {
    int mode = info->domain_attr->mr_mode;
    CHECK(mode & (MR_BASIC | FI_MR_PROV_KEY));
    uintptr_t base = mode & (MR_BASIC | FI_MR_VIRT_ADDR) ? (uintptr_t)in + 8 : 0;
    struct fid_mr *region = expose(in + 8, 100, 0), *twin = expose(in + 8, 100, 0);
    uint64_t key = fi_mr_key(region);
    CHECK(key != fi_mr_key(twin));
    POST(fi_write(a.ep, out, 10, NULL, b.address, base + 90, key, &first));
    CHECK(next(a).op_context == &first && !memcmp(in + 98, out, 10));
    OK(fi_atomic(a.ep, out, 2, NULL, b.address, base, key, FI_UINT8, FI_SUM, &first));
    CHECK(next(a).op_context == &first && !memcmp(in + 8, out, 2));
    OK(fi_write(a.ep, out, 1, NULL, b.address, base - 1, key, &first));
    CHECK(next_error(a).err == FI_EACCES);
    OK(fi_close(&region->fid));
    OK(fi_close(&twin->fid));
}

static void counters_of_remote_access(void) {
    struct fid_mr *counted = expose(in, sizeof in, 1), *other = expose(in, 8, 2);
    struct fid_cntr *counters[3];
    uint64_t before;
    for (int at = 0; at < 3; at++)
        OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counters[at], NULL));
    struct side target = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
    OK(fi_ep_bind(target.ep, &counters[0]->fid, FI_REMOTE_READ));
    OK(fi_ep_bind(target.ep, &counters[1]->fid, FI_REMOTE_WRITE));
    OK(fi_mr_bind(counted, &counters[2]->fid, FI_REMOTE_WRITE));
    /* Several times, because a link may take a window's later operations past the target. */
    for (uint64_t round = 1; round <= 3; round++) {
        memset(in, 0, sizeof in);
        POST(fi_write(a.ep, out, sizeof out, NULL, target.address, 0, 1, NULL));
        OK(fi_cntr_wait(counters[2], 3 * round - 2, PATIENCE));
        CHECK(!memcmp(in, out, sizeof in));
        OK(fi_write(a.ep, out, 8, NULL, target.address, 0, 2, NULL));
        OK(fi_atomic(a.ep, out, 1, NULL, target.address, 0, 1, FI_UINT64, FI_SUM, NULL));
        OK(fi_fetch_atomic(a.ep, out, 1, NULL, &before, NULL, target.address, 0, 1, FI_UINT64, FI_SUM, NULL));
        OK(fi_read(a.ep, in + 64, 8, NULL, target.address, 0, 1, NULL));
        OK(fi_cntr_wait(a.counter, 5 * round, PATIENCE));
        CHECK(fi_cntr_read(counters[0]) == 2 * round && fi_cntr_read(counters[1]) == 3 * round);
        CHECK(fi_cntr_read(counters[2]) == 3 * round);
    }
    /* Short messages break into a long write, which still counts once. */
    const size_t len = 32 << 20;
    char *bytes = calloc(2, len);
    struct fid_mr *wide = expose(bytes, len, 3);
    struct fi_cq_tagged_entry entry = {0};
    OK(fi_write(a.ep, bytes + len, len, NULL, target.address, 0, 3, &first));
    while (fi_cq_read(a.cq, &entry, 1) != 1 || entry.op_context != &first)
        fi_tinject(a.ep, out, 8, target.address, 1);
    CHECK(fi_cntr_read(counters[1]) == 10);
    OK(fi_close(&wide->fid));
    free(bytes);
    close_side(target);
    for (int at = 0; at < 3; at++)
        OK(fi_close(&counters[at]->fid));
    OK(fi_close(&counted->fid));
    OK(fi_close(&other->fid));
}

static void a_target_that_never_polls(void) {
    struct stranger target = open_stranger(info);
    struct fid_mr *region;
    double cell = 1, before;
    CHECK(info->domain_attr->data_progress == FI_PROGRESS_AUTO);
    OK(fi_mr_reg(target.domain, &cell, 8, BOTH, 0, 1, 0, &region, NULL));
    for (int round = 1; round <= 3; round++) {
        POST(fi_fetch_atomic(a.ep, &(double){1}, 1, NULL, &before, NULL, target.address, 0, 1, FI_DOUBLE, FI_SUM, NULL));
        CHECK(next(a).flags == (FI_ATOMIC | FI_READ) && before == round);
    }
    OK(fi_close(&region->fid));
    close_stranger(target);
    POST(fi_atomic(a.ep, &(double){1}, 1, NULL, target.address, 0, 1, FI_DOUBLE, FI_SUM, &first));
    CHECK(next_error(a).op_context == &first);
}

static void a_wait_descriptor_nests_twice(void) {
    int fd, sets[2];
    OK(fi_control(&b.cq->fid, FI_GETWAIT, &fd));
    for (int level = 0; level < 2; fd = sets[level++])
        OK(epoll_ctl(sets[level] = epoll_create1(0), EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
    OK(fi_trecv(b.ep, in, 8, NULL, ANY, 1, 0, &first));
    POST(fi_tinject(a.ep, out, 8, b.address, 1));
    CHECK(next(b).op_context == &first);
    close(sets[1]);
    close(sets[0]);
}

static void socket_addresses(void) {
    struct sockaddr_in name, again;
    char text[64], expected[64];
    OK(fi_getname(&b.ep->fid, &name, &(size_t){sizeof name}));
    OK(fi_av_lookup(av, b.address, &again, &(size_t){sizeof again}));
    CHECK(name.sin_family == AF_INET && name.sin_port && name.sin_addr.s_addr && !memcmp(&name, &again, sizeof name));
    sprintf(expected, "fi_sockaddr_in://%s:%d", inet_ntoa(name.sin_addr), ntohs(name.sin_port));
    CHECK(!strcmp(fi_av_straddr(av, &name, text, &(size_t){sizeof text}), expected));

    /* A server that is absent holds up no other, and one that starts again is found again. */
    struct fi_info *fixed = fi_dupinfo(info);
    fi_addr_t absent;
    name.sin_port = ((struct sockaddr_in *)fixed->src_addr)->sin_port = htons(7422);
    CHECK(fi_av_insert(av, &name, 1, &absent, 0, NULL) == 1);
    CHECK(fi_tinject(a.ep, out, 8, absent, 1) == -FI_EAGAIN);
    for (int life = 0; life < 2; life++) {
        struct stranger server = open_stranger(fixed);
        OK(fi_trecv(server.side.ep, in, 8, NULL, ANY, 1, 0, &first));
        POST(fi_tinject(a.ep, out, 8, absent, 1));
        CHECK(next(server.side).op_context == &first);
        OK(fi_trecv(a.ep, in, 8, NULL, absent, 1, 0, &second));
        close_stranger(server);
        CHECK(next_error(a).err == FI_ECONNRESET);
    }
    fi_freeinfo(fixed);

    setenv("TAUTLINE_OFI_TOKEN", "another job's", 1);
    struct stranger guarded = open_stranger(info);
    unsetenv("TAUTLINE_OFI_TOKEN");
    ssize_t status;
    while ((status = fi_tinject(a.ep, out, 8, guarded.address, 1)) == -FI_EAGAIN) {}
    CHECK(status == -FI_ECONNREFUSED);
    close_stranger(guarded);
}

static void run(const char *name, void (*test)(void), uint64_t caps, int mr_mode) {
    for (int is_safe = 0; is_safe < 2; is_safe++) {
        fprintf(stderr, "%s\n", name);
        memset(in, 0, sizeof in);
        OK(ask_for(caps, mr_mode, &info));
        CHECK(info->domain_attr->av_type == FI_AV_UNSPEC);
        /* As ADIOS2 does, whatever the answer was. */
        CHECK(info->domain_attr->mr_mode == (mr_mode & MR_BASIC));
        info->domain_attr->mr_mode = mr_mode;
        info->domain_attr->threading = is_safe ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
        OK(fi_fabric(info->fabric_attr, &fabric, NULL));
        OK(fi_domain(fabric, info, &domain, NULL));
        OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
        a = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
        b = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
        test();
        close_side(a);
        close_side(b);
        OK(fi_close(&av->fid));
        OK(fi_close(&domain->fid));
        OK(fi_close(&fabric->fid));
        fi_freeinfo(info);
    }
}

int main(void) {
#define RUN(test, caps, mr_mode) run(#test, test, caps, mr_mode)
    stand_in = getenv("TAUTLINE_OFI_NAME");
    for (size_t at = 0; at < sizeof out; at++)
        out[at] = (char)(at % 251 + 1);
    RUN(every_atomic_on_every_type, 0, 0);
    RUN(atomics_in_pieces_and_at_their_limits, 0, 0);
    RUN(atomics_of_both_kinds_keep_their_order, 0, 0);
    RUN(the_whole_address_space, 0, 0);
    RUN(regions_with_chosen_keys, 0, MR_BASIC);
    RUN(regions_with_chosen_keys, 0, FI_MR_PROV_KEY);
    RUN(regions_with_chosen_keys, 0, FI_MR_PROV_KEY | FI_MR_VIRT_ADDR);
    RUN(counters_of_remote_access, FI_RMA_EVENT, 0);
    RUN(a_target_that_never_polls, 0, 0);
    RUN(a_wait_descriptor_nests_twice, 0, 0);
    if (stand_in)
        RUN(socket_addresses, FI_DIRECTED_RECV, 0);
    setenv("TAUTLINE_PROGRESS", "manual", 1);
    CHECK(ask_for(0, 0, &info) == -FI_ENODATA);
    return 0;
}
