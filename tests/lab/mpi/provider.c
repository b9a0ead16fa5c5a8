/* Checks what libfabric's manual promises of a provider and MPI does not exercise.
 * Each case has two endpoints of one domain, so polling either moves both. */
#include "sides.h"

static ssize_t send_with(struct side from, uint64_t tag, size_t len, uint64_t flags) {
    struct iovec piece = {out, len};
    struct fi_msg_tagged message = {&piece, NULL, 1, b.address, tag, 0, &first, 0};
    return fi_tsendmsg(from.ep, &message, flags);
}

static void receive_with(uint64_t tag, uint64_t flags) {
    struct iovec piece = {in, sizeof in};
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){&piece, NULL, 1, ANY, tag, 0, &second, 0}, flags));
}

static void vectors_data_and_source(void) {
    struct iovec from[] = {{out, 3}, {out + 3, 99997}}, to[] = {{in, 50000}, {in + 50000, 60000}};
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;
    OK(fi_trecv(b.ep, in, 1, NULL, b.address, 0, ~0ULL, &first));
    OK(fi_trecvv(b.ep, to, NULL, 2, a.address, 0x10, 0xf, &second));
    OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){from, NULL, 2, b.address, 0x17, 0, &first, ~0ULL}, FI_REMOTE_CQ_DATA));
    CHECK(fi_cq_sreadfrom(b.cq, &entry, 1, &source, NULL, PATIENCE) == 1 && source == a.address);
    CHECK(entry.op_context == &second && entry.len == 100000 && entry.tag == 0x17 && entry.data == ~0ULL);
    CHECK(entry.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA) && !memcmp(in, out, 100000));
    CHECK(next(a).flags == (FI_TAGGED | FI_SEND));
    OK(fi_cancel(&b.ep->fid, &first));
    CHECK(next_error(b).err == FI_ECANCELED);
}

static void every_format_and_no_overrun(void) {
    const size_t sizes[] = {0, sizeof(struct fi_cq_entry), sizeof(struct fi_cq_msg_entry),
                            sizeof(struct fi_cq_data_entry), sizeof(struct fi_cq_tagged_entry)};
    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        struct side side = open_side(info, format, 0);
        for (int at = 0; at < 100; at++)
            OK(fi_send(side.ep, out, 1, NULL, b.address, out + at));
        OK(fi_cntr_wait(side.counter, 100, PATIENCE));
        memset(in, 1, 101 * sizes[format]);
        CHECK(fi_cq_read(side.cq, in, 200) == 100 && in[100 * sizes[format]] == 1);
        long sum = 0;
        for (int at = 0; at < 100; at++) {
            char *context;
            memcpy(&context, in + at * sizes[format], sizeof context);
            sum += context - out;
        }
        CHECK(sum == 99 * 100 / 2);
        close_side(side);
    }
}

static void truncation(void) {
    OK(fi_trecv(b.ep, in, 10, NULL, ANY, 5, 0, &second));
    OK(fi_tsenddata(a.ep, out, sizeof out, NULL, 42, b.address, 5, &first));
    struct fi_cq_err_entry error = next_error(b);
    CHECK(error.err == FI_ETRUNC && error.len == 10 && error.olen == sizeof out - 10);
    CHECK(error.tag == 5 && error.data == 42 && !memcmp(in, out, 10) && in[10] == 0);
    CHECK(next(a).op_context == &first);
}

static void peek_claim_and_discard(void) {
    receive_with(1, FI_PEEK);
    CHECK(next_error(b).err == FI_ENOMSG);
    for (int tag = 1; tag <= 3; tag++)
        OK(send_with(a, tag, 100 * tag, FI_DELIVERY_COMPLETE));
    OK(fi_cntr_wait(a.counter, 3, PATIENCE));
    const uint64_t steps[][2] = {{1, FI_PEEK}, {1, FI_PEEK | FI_DISCARD}, {2, FI_PEEK | FI_CLAIM},
                                 {2, FI_CLAIM | FI_DISCARD}, {3, FI_PEEK | FI_CLAIM}, {3, FI_CLAIM}};
    for (int step = 0; step < 6; step++) {
        receive_with(steps[step][0], steps[step][1]);
        CHECK(next(b).len == 100 * steps[step][0]);
    }
    CHECK(!memcmp(in, out, 300));
    for (int tag = 1; tag <= 3; tag++) {
        receive_with(tag, FI_PEEK);
        CHECK(next_error(b).err == FI_ENOMSG);
    }
}

static void multi_receive(void) {
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){100}, sizeof(size_t)));
    for (int at = 0; at < 3; at++)
        OK(fi_recvmsg(b.ep, &(struct fi_msg){&(struct iovec){in + 1000 * at, 350}, NULL, 1, ANY, out + at, 0}, FI_MULTI_RECV));
    for (int at = 0; at < 4; at++)
        POST(fi_inject(a.ep, out + at, 100, b.address));
    for (int at = 0; at < 4; at++) {
        struct fi_cq_tagged_entry entry = next(b);
        CHECK(entry.op_context == out + at / 3 && entry.buf == in + at / 3 * 1000 + at % 3 * 100);
        CHECK(!memcmp(entry.buf, out + at, 100) && !!(entry.flags & FI_MULTI_RECV) == (at == 2));
    }
    for (int at = 2; at >= 1; at--) {
        OK(fi_cancel(&b.ep->fid, out + at));
        CHECK(next_error(b).op_context == out + at);
    }
    CHECK(is_empty(a) && fi_cntr_read(a.counter) == 4);

    /* Ordinary receives wait behind an older buffer, and can be cancelled there. */
    OK(fi_recvmsg(b.ep, &(struct fi_msg){&(struct iovec){in, 350}, NULL, 1, ANY, out, 0}, FI_MULTI_RECV));
    for (int at = 1; at < 3; at++)
        OK(fi_recv(b.ep, in + 1000 * at, 100, NULL, ANY, out + at));
    OK(fi_cancel(&b.ep->fid, out + 1));
    CHECK(next_error(b).op_context == out + 1);
    for (int at = 0; at < 4; at++)
        POST(fi_inject(a.ep, out + at, 100, b.address));
    for (int at = 0; at < 4; at++) {
        struct fi_cq_tagged_entry entry = next(b);
        CHECK(entry.op_context == out + at / 3 * 2 && !memcmp(entry.buf, out + at, 100));
    }
}

static void selective_completion_and_levels(void) {
    struct side side = open_side(info, FI_CQ_FORMAT_TAGGED, FI_SELECTIVE_COMPLETION);
    OK(send_with(side, 1, 8, FI_TRANSMIT_COMPLETE));
    OK(fi_cntr_wait(side.counter, 1, PATIENCE));
    OK(send_with(side, 2, 8, FI_COMPLETION | FI_MATCH_COMPLETE));
    CHECK(is_empty(side));
    receive_with(2, 0);
    CHECK(next(side).op_context == &first && next(b).tag == 2);
    CHECK(fi_cntr_wait(side.counter, 3, 1) == -FI_ETIMEDOUT);
    /* Closing drops a send that nobody receives. */
    OK(send_with(side, 3, sizeof out, 0));
    close_side(side);
}

static void remote_memory(void) {
    struct fid_mr *region, *twin;
    OK(fi_mr_reg(domain, in, sizeof in, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, ~0ULL, 0, &region, NULL));
    CHECK(fi_mr_reg(domain, in, 1, FI_REMOTE_READ, 0, ~0ULL, 0, &twin, NULL) == -FI_ENOKEY);
    OK(fi_writedata(a.ep, out, 500000, NULL, 77, b.address, 64, ~0ULL, &first));
    struct fi_cq_tagged_entry entry = next(b);
    CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 77);
    CHECK(entry.len == 500000 && !memcmp(in + 64, out, 500000) && next(a).flags == (FI_RMA | FI_WRITE));

    uint64_t value = 5, expected = 10, before;
    POST(fi_inject_write(a.ep, &value, 8, b.address, 0, ~0ULL));
    OK(fi_cntr_wait(a.counter, 2, PATIENCE));
    POST(fi_inject_atomic(a.ep, &value, 1, b.address, 0, ~0ULL, FI_UINT64, FI_SUM));
    OK(fi_compare_atomic(a.ep, &value, 1, NULL, &expected, NULL, &before, NULL, b.address, 0, ~0ULL, FI_UINT64, FI_CSWAP, &first));
    CHECK(next(a).flags == (FI_ATOMIC | FI_READ) && before == 10);
    OK(fi_read(a.ep, &before, 8, NULL, b.address, 0, ~0ULL, &first));
    CHECK(next(a).flags == (FI_RMA | FI_READ) && before == 5);

    OK(fi_write(a.ep, out, 2, NULL, b.address, sizeof in - 1, ~0ULL, &first));
    CHECK(next_error(a).err == FI_EACCES);
    OK(fi_close(&region->fid));
    OK(fi_read(a.ep, &before, 8, NULL, b.address, 0, ~0ULL, &second));
    CHECK(next_error(a).op_context == &second && fi_cntr_readerr(a.counter) == 2);
}

/* Each receive finds its message waiting, so the queue always has an entry to give. */
static void ready_completions_let_messages_in(void) {
    struct fi_cq_tagged_entry entries[2];
    for (int sent = 0; sent <= 1000; sent++)
        POST(fi_tinject(b.ep, out, 8, a.address, sent < 1000 ? 2 : 1));
    OK(fi_trecv(a.ep, in, 8, NULL, ANY, 1, 0, &first));
    CHECK(next(a).op_context == &first);
    OK(fi_trecv(a.ep, in, 8, NULL, ANY, 1, 0, &first));
    POST(fi_tinject(b.ep, out, 8, a.address, 1));
    for (int round = 0, arrived = 0; !arrived; round++) {
        CHECK(round < 1000);
        OK(fi_trecv(a.ep, in + 8, 8, NULL, ANY, 2, 0, &second));
        ssize_t count = fi_cq_read(a.cq, entries, 2);
        CHECK(count > 0);
        arrived = entries[0].op_context == &first || entries[count - 1].op_context == &first;
        usleep(1000);
    }
}

static void regions_keep_to_their_access(void) {
    struct fid_mr *readable, *writable;
    OK(fi_mr_reg(domain, in, 8, FI_REMOTE_READ, 0, 1, 0, &readable, NULL));
    OK(fi_mr_reg(domain, out, 8, FI_REMOTE_WRITE, 0, 2, 0, &writable, NULL));
    OK(fi_write(a.ep, out, 8, NULL, b.address, 0, 1, &first));
    CHECK(next_error(a).err == FI_EACCES);
    OK(fi_read(a.ep, in, 8, NULL, b.address, 0, 2, &first));
    CHECK(next_error(a).err == FI_EACCES && in[0] == 0);
    OK(fi_close(&readable->fid));
    OK(fi_close(&writable->fid));
}

/* Each works on a value of 12 with an operand of 10. The upper half of a wide value is in use too. */
static void every_atomic_in_both_widths(void) {
    const uint64_t after[][2] = {{FI_SUM, 22}, {FI_BAND, 8},          {FI_BOR, 14},        {FI_BXOR, 6},
                                 {FI_MIN, 10}, {FI_ATOMIC_WRITE, 10}, {FI_ATOMIC_READ, 12}, {FI_MAX, 12}};
    struct fid_mr *region;
    uint64_t cell = 0;
    OK(fi_mr_reg(domain, &cell, 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &region, NULL));
    for (size_t at = 0; at < sizeof after / sizeof *after; at++)
        for (int wide = 0; wide < 2; wide++) {
            const uint64_t both = 0x100000001, operand = 10 * both;
            const uint64_t upper = wide ? after[at][1] : 12, fetched_upper = wide ? 12 : 99;
            uint64_t before = 99 * both;
            cell = 12 * both;
            OK(fi_fetch_atomic(a.ep, &operand, 1, NULL, &before, NULL, b.address, 0, 1, wide ? FI_UINT64 : FI_UINT32,
                               after[at][0], &first));
            CHECK(next(a).op_context == &first);
            CHECK(cell == (upper << 32 | after[at][1]) && before == (fetched_upper << 32 | 12));
        }
    OK(fi_close(&region->fid));
}

/* Twice, because the first use of an address takes the long way. */
static void injected_data_is_whole(void) {
    struct side side = open_uncounted(info, FI_CQ_FORMAT_TAGGED, 0);
    OK(fi_enable(side.ep));
    for (uint64_t data = ~0ULL; data >= ~1ULL; data--) {
        OK(fi_trecv(b.ep, in, 8, NULL, ANY, 1, 0, NULL));
        POST(fi_tinjectdata(side.ep, out, 8, data, b.address, 1));
        CHECK(next(b).data == data);
        OK(fi_recv(b.ep, in, 8, NULL, ANY, NULL));
        POST(fi_injectdata(side.ep, out, 8, data, b.address));
        CHECK(next(b).data == data);
    }
    OK(fi_close(&side.ep->fid));
    OK(fi_close(&side.cq->fid));
}

static void *send_later(void *unused) {
    usleep(50000);
    POST(fi_tinject(a.ep, out, 8, b.address, 1));
    usleep(50000);
    OK(fi_cq_signal(b.cq));
    return unused;
}

static void descriptors_and_signals(void) {
    struct fi_cq_tagged_entry entry;
    struct epoll_event event = {.events = EPOLLIN};
    int fd, set = epoll_create1(0);
    pthread_t thread;
    OK(fi_control(&b.cq->fid, FI_GETWAIT, &fd));
    OK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
    receive_with(1, 0);
    OK(pthread_create(&thread, NULL, send_later, NULL));
    while (fi_cq_read(b.cq, &entry, 1) != 1)
        if (fi_trywait(fabric, &(struct fid *){&b.cq->fid}, 1) == 0)
            CHECK(epoll_wait(set, &event, 1, PATIENCE) == 1);
    OK(pthread_join(thread, NULL));
    OK(fi_cq_signal(b.cq));
    CHECK(fi_cq_sread(b.cq, &entry, 1, NULL, -1) == -FI_EAGAIN);
    close(set);
}

static void poll_sets(void) {
    struct fid_poll *set;
    void *ready[2];
    OK(fi_poll_open(domain, &(struct fi_poll_attr){0}, &set));
    OK(fi_poll_add(set, &a.cq->fid, 0));
    OK(fi_poll_add(set, &b.cq->fid, 0));
    b.cq->fid.context = &second;
    receive_with(1, 0);
    CHECK(fi_poll(set, ready, 2) == 0);
    POST(fi_tinject(a.ep, out, 8, b.address, 1));
    while (fi_poll(set, ready, 2) == 0) {}
    CHECK(fi_poll(set, ready, 2) == 1 && ready[0] == &second);
    OK(fi_poll_del(set, &b.cq->fid, 0));
    CHECK(fi_poll(set, ready, 2) == 0);
    /* A queue may be closed while it is a member, and its successor is not one. */
    struct side side = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
    OK(fi_poll_add(set, &side.cq->fid, 0));
    close_side(side);
    side = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
    OK(send_with(side, 1, 8, 0));
    OK(fi_cntr_wait(side.counter, 1, PATIENCE));
    CHECK(fi_poll(set, ready, 2) == 0);
    close_side(side);
    OK(fi_close(&set->fid));
}

enum { THREADS = 4, EACH = 2000 };

static void *send_and_receive(void *total) {
    for (int at = 0; at < EACH; at++) {
        OK(fi_trecv(b.ep, NULL, 0, NULL, ANY, 0, ~0ULL, NULL));
        POST(fi_tinject(a.ep, NULL, 0, b.address, at));
        *(uint64_t *)total += next(b).tag;
    }
    return NULL;
}

static void threads_share_endpoints(void) {
    pthread_t threads[THREADS];
    uint64_t totals[THREADS] = {0}, total = 0;
    for (int at = 0; at < THREADS; at++)
        OK(pthread_create(&threads[at], NULL, send_and_receive, &totals[at]));
    for (int at = 0; at < THREADS; at++) {
        OK(pthread_join(threads[at], NULL));
        total += totals[at];
    }
    CHECK(total == (uint64_t)THREADS * EACH * (EACH - 1) / 2);
}

static void a_closed_peer_is_an_error(void) {
    struct side side = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
    for (int at = 0; at < 2; at++)
        OK(fi_trecv(b.ep, in, 8, NULL, side.address, 1, 0, out + at));
    POST(fi_tinject(side.ep, out, 8, b.address, 1));
    close_side(side);
    CHECK(next(b).op_context == out && next_error(b).op_context == out + 1);
}

/* The peer has a domain of its own, which nothing polls, so both sends stay under way. */
static void a_cancel_outlives_the_peer(void) {
    struct fid_domain *own = domain;
    struct fid_av *own_av = av;
    char name[64];
    fi_addr_t address;
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    struct side side = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
    OK(fi_getname(&side.ep->fid, name, &(size_t){sizeof name}));
    CHECK(fi_av_insert(own_av, name, 1, &address, 0, NULL) == 1);
    static char beyond_eager[3 << 20];
    OK(fi_tsend(a.ep, beyond_eager, sizeof beyond_eager, NULL, address, 1, &first));
    OK(fi_tsend(a.ep, beyond_eager, sizeof beyond_eager, NULL, address, 1, &second));
    CHECK(is_empty(a) && is_empty(side) && is_empty(a));
    OK(fi_cancel(&a.ep->fid, &first));
    close_side(side);
    for (int at = 0; at < 2; at++) {
        struct fi_cq_err_entry entry = next_error(a);
        CHECK(entry.err == (entry.op_context == &first ? FI_ECANCELED : FI_ECONNRESET));
    }
    OK(fi_close(&av->fid));
    OK(fi_close(&domain->fid));
    domain = own;
    av = own_av;
}

/* The sanitizer suite sees any touch of the buffers after the closes. */
static void closing_lets_go_of_memory(void) {
    const size_t len = sizeof out;
    struct fid_mr *kept, *closed;
    OK(fi_mr_reg(domain, in, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &kept, NULL));
    for (int polls = 0; polls < 12; polls++) {
        struct side side = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
        struct fi_cq_err_entry entry = {0};
        char *heap = calloc(5, len);
        OK(fi_mr_reg(domain, heap, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 2, 0, &closed, NULL));
        OK(fi_trecv(side.ep, heap + len, len, NULL, ANY, 1, 0, NULL));
        OK(fi_tsend(side.ep, heap + 2 * len, len, NULL, b.address, 1, NULL));
        OK(fi_write(side.ep, heap + 3 * len, len, NULL, b.address, 0, 1, NULL));
        OK(fi_read(side.ep, heap + 4 * len, len, NULL, b.address, 0, 1, NULL));
        OK(fi_trecv(b.ep, in, len, NULL, side.address, 1, 0, NULL));
        OK(fi_tsend(b.ep, out, len, NULL, side.address, 1, NULL));
        OK(fi_write(b.ep, out, len, NULL, side.address, 0, 2, NULL));
        OK(fi_read(b.ep, in, len, NULL, side.address, 0, 2, NULL));
        for (int at = 0; at < polls; at++)
            fi_cq_read(a.cq, NULL, 0);
        OK(fi_close(&closed->fid));
        close_side(side);
        free(heap);
        for (int at = 0; at < 4; at++)
            CHECK(fi_cq_sread(b.cq, &entry, 1, NULL, PATIENCE) == 1 || fi_cq_readerr(b.cq, &entry, 0) == 1);
    }
    OK(fi_close(&kept->fid));
}

static void bad_arguments(void) {
    struct fi_info *none;
    fi_addr_t address;
    CHECK(fi_av_insert(av, out, 1, &address, 0, NULL) == 0 && address == FI_ADDR_NOTAVAIL);
    CHECK(fi_send(a.ep, out, 1, NULL, 999, NULL) == -FI_EINVAL);
    CHECK(fi_inject(a.ep, out, sizeof out, b.address) == -FI_EMSGSIZE);
    CHECK(fi_listen((struct fid_pep *)a.ep) == -FI_ENOSYS);
    CHECK(fi_close(&domain->fid) == -FI_EBUSY);
    CHECK(ask(NULL, NULL, 0, FI_MSG | FI_HMEM, &none) == -FI_ENODATA);
}

static void *poll_once(void *side) {
    CHECK(next(*(struct side *)side).len == 5);
    return NULL;
}

static void node_and_service(void) {
    struct fi_info *listening, *calling;
    struct fid_domain *clients = domain;
    struct fid_av *clients_av = av;
    fi_addr_t address;
    pthread_t thread;
    OK(ask("127.0.0.1", "7421", FI_SOURCE, FI_MSG, &listening));
    OK(ask("127.0.0.1", "7421", 0, FI_MSG, &calling));
    OK(fi_domain(fabric, listening, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
    struct side server = open_side(listening, FI_CQ_FORMAT_TAGGED, 0);
    OK(fi_recv(server.ep, in, 8, NULL, ANY, NULL));
    OK(pthread_create(&thread, NULL, poll_once, &server));
    CHECK(fi_av_insert(clients_av, calling->dest_addr, 1, &address, 0, NULL) == 1);
    POST(fi_inject(a.ep, "hello", 5, address));
    OK(pthread_join(thread, NULL));
    close_side(server);
    OK(fi_close(&av->fid));
    OK(fi_close(&domain->fid));
    domain = clients;
    av = clients_av;
    fi_freeinfo(listening);
    fi_freeinfo(calling);
}

static void run_cases(enum fi_threading threading) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(vectors_data_and_source), CASE(every_format_and_no_overrun), CASE(truncation),
                 CASE(peek_claim_and_discard), CASE(multi_receive), CASE(selective_completion_and_levels),
                 CASE(remote_memory), CASE(descriptors_and_signals), CASE(threads_share_endpoints),
                 CASE(a_closed_peer_is_an_error), CASE(bad_arguments), CASE(node_and_service),
                 CASE(poll_sets), CASE(closing_lets_go_of_memory), CASE(regions_keep_to_their_access),
                 CASE(every_atomic_in_both_widths), CASE(injected_data_is_whole),
                 CASE(ready_completions_let_messages_in), CASE(a_cancel_outlives_the_peer)};
    info->domain_attr->threading = threading;
    OK(fi_domain(fabric, info, &domain, NULL));
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        if (threading != FI_THREAD_SAFE && (cases[at].run == descriptors_and_signals || cases[at].run == threads_share_endpoints))
            continue;
        fprintf(stderr, "%s\n", cases[at].name);
        memset(in, 0, sizeof in);
        OK(fi_av_open(domain, &(struct fi_av_attr){.type = at % 2 ? FI_AV_MAP : FI_AV_TABLE}, &av, NULL));
        a = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
        b = open_side(info, FI_CQ_FORMAT_TAGGED, 0);
        cases[at].run();
        close_side(a);
        close_side(b);
        OK(fi_close(&av->fid));
    }
    OK(fi_close(&domain->fid));
}

int main(void) {
    for (size_t at = 0; at < sizeof out; at++)
        out[at] = (char)(at % 251 + 1);
    OK(ask(NULL, NULL, 0, 0, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    run_cases(FI_THREAD_SAFE);
    /* This takes no lock, and has short ways of its own. */
    run_cases(FI_THREAD_DOMAIN);
    OK(fi_close(&fabric->fid));
    fi_freeinfo(info);
    return 0;
}
