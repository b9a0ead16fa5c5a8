/* The model's streams and events. Work is put off for as long as the driver could put it off. */
#include "model.h"

#include <sched.h>

struct work {
    struct work *next;
    enum { COPY, FILL, AWAIT } kind;
    CUdeviceptr to, from;
    size_t size;
    unsigned value;
    /* The allocations as they were when it was queued. */
    unsigned long long to_id, from_id;
    /* A copy of ordinary host memory, which is taken at once. */
    char *snapshot;
};

struct CUstream_st {
    struct CUstream_st *next;
    struct work *first, *last;
    unsigned long long queued, done;
    bool was_asked;
};

struct CUevent_st {
    CUstream stream;
    unsigned long long place;
};

/* All the default streams are one here. No stream is ever freed, since events point to them. */
static struct CUstream_st default_stream, *streams = &default_stream;
static long copies_until_failure = -1;

static CUstream named(CUstream stream) { return (uintptr_t)stream <= 2 ? &default_stream : stream; }

/* Lets so many more copies start, and fails the rest. A negative count ends that. */
void cuda_model_fail_after(long copies) {
    LOCK;
    copies_until_failure = copies;
}

static unsigned long long id_at(CUdeviceptr address) {
    return model_find(address) ? model_find(address)->id : 0;
}

/* Where the model keeps the bytes at an address, with `size` cut to how many of them lie there. */
static char *bytes_at(CUdeviceptr address, size_t *size) {
    struct allocation *it = model_find(address);
    if (!it)
        return (char *)address;
    size_t room = it->start + it->size - address;
    *size = *size < room ? *size : room;
    return it->bytes + (address - it->start);
}

static bool is_valid(CUdeviceptr address, size_t size) {
    struct allocation *it = model_find(address);
    while (it && it->has_access && address + size > it->start + it->size)
        if (it->kind != SEGMENT || !(it = model_find(it->start + it->size)))
            return false;
    return !it || it->has_access;
}

static bool perform(const struct work *work) {
    if (work->kind == AWAIT)
        return *(volatile uint32_t *)work->to >= work->value;
    if (id_at(work->to) != work->to_id || (!work->snapshot && id_at(work->from) != work->from_id))
        model_violation("memory went away before its copy had been seen to end");
    for (size_t at = 0, size; (size = work->size - at); at += size) {
        char *to = bytes_at(work->to + at, &size);
        if (work->kind == FILL) {
            memset(to, work->value, size);
        } else {
            const char *from = work->snapshot ? work->snapshot + at : bytes_at(work->from + at, &size);
            memmove(to, from, size);
        }
    }
    return true;
}

static bool advance(CUstream stream, unsigned long long place) {
    for (struct work *work; stream->done < place && perform(work = stream->first); stream->done++) {
        stream->first = work->next;
        free(work->snapshot), free(work);
    }
    return stream->done >= place;
}

void model_drain(void) {
    for (CUstream stream = streams; stream; stream = stream->next)
        advance(stream, stream->queued);
}

static CUresult query(CUstream stream, unsigned long long place) {
    if (stream->done < place)
        NEED(!(stream->was_asked ^= true) && advance(stream, place), NOT_READY);
    return CUDA_SUCCESS;
}

static CUresult synchronize(CUstream stream) {
    for (unsigned long long place = stream->queued; !advance(stream, place);)
        pthread_mutex_unlock(&model_lock), sched_yield(), pthread_mutex_lock(&model_lock);
    return CUDA_SUCCESS;
}

static CUresult enqueue(CUstream stream, struct work work) {
    NEED(is_valid(work.to, work.size) && is_valid(work.from, work.size), INVALID_VALUE);
    work.to_id = id_at(work.to), work.from_id = id_at(work.from);
    if (work.kind == COPY && !model_find(work.from))
        work.snapshot = memcpy(malloc(work.size), (void *)work.from, work.size);
    struct work *kept = memcpy(malloc(sizeof work), &work, sizeof work);
    stream = named(stream);
    stream->last = *(stream->first ? &stream->last->next : &stream->first) = kept;
    stream->queued++;
    /* A copy to ordinary host memory has ended when its call returns. */
    return work.kind == COPY && !model_find(work.to) ? synchronize(stream) : CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    ENTER;
    NEED(copies_until_failure, ECC_UNCORRECTABLE);
    copies_until_failure -= copies_until_failure > 0;
    return enqueue(stream, (struct work){.kind = COPY, .to = to, .from = from, .size = size});
}

#ifndef WITHOUT_BATCHES
/* A batch promises no order, so it goes backwards. */
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *how,
                            size_t *firsts, size_t kinds, CUstream stream) {
    NEED(count && kinds && firsts[0] == 0 && how->srcAccessOrder && (uintptr_t)stream > 1, INVALID_VALUE);
    CUresult outcome = CUDA_SUCCESS;
    while (count-- && !outcome)
        outcome = sizes[count] ? cuMemcpyAsync(to[count], from[count], sizes[count], stream) : CUDA_ERROR_INVALID_VALUE;
    LOCK;
    model_count("batch");
    return outcome;
}
#endif

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyAsync(to, from, size, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    return cuMemcpyAsync(to, (uintptr_t)from, size, NULL) ?: cuStreamSynchronize(NULL);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
    ENTER;
    NEED(model_find(to), INVALID_VALUE);
    return enqueue(stream, (struct work){.kind = FILL, .to = to, .size = size, .value = value});
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr pinned, cuuint32_t value, unsigned flags) {
    ENTER;
    return enqueue(stream, (struct work){.kind = AWAIT, .to = pinned, .value = value});
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER;
    *stream = calloc(1, sizeof **stream);
    (*stream)->next = streams;
    streams = *stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return CUDA_SUCCESS; }

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER;
    *context = model_context;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER;
    return query(named(stream), named(stream)->queued);
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER;
    return synchronize(named(stream));
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER;
    *event = calloc(1, sizeof **event);
    (*event)->stream = &default_stream;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    *event = (struct CUevent_st){named(stream), model_has("hasty") ? 0 : named(stream)->queued};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    LOCK;
    return query(event->stream, event->place);
}

CUresult cuEventDestroy(CUevent event) {
    free(event);
    return CUDA_SUCCESS;
}
