/* The model's allocations, and sharing them. */
#include "model.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARENA ((size_t)64 << 30)
#define FILE_HANDLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static struct allocation *all;

/* What a CUmemGenericAllocationHandle points to. */
struct physical {
    int file, handle_types;
};

/* What a CUipcMemHandle holds. */
struct exported {
    int process, file;
    CUdeviceptr start;
    size_t size;
    unsigned long long id, inode;
};

static struct allocation *find(CUdeviceptr address, bool is_reservation) {
    struct allocation *it = all;
    while (it && (address - it->start >= it->size || (it->kind == RESERVED) != is_reservation))
        it = it->next;
    return it;
}

struct allocation *model_find(CUdeviceptr address) { return find(address, false); }

/* The lowest device addresses that are free. */
static CUdeviceptr place(size_t size) {
    static CUdeviceptr arena;
    if (!arena)
        arena = ROUNDED((uintptr_t)mmap(NULL, ARENA + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    CUdeviceptr start = arena;
    for (struct allocation *it = all; it;) {
        bool clashes = it->start < start + size && start < it->start + it->size;
        start = clashes ? ROUNDED(it->start + it->size) : start;
        it = clashes ? all : it->next;
    }
    return start;
}

static struct stat status_of(int file) {
    struct stat status = {0};
    fstat(file, &status);
    return status;
}

static int new_file(size_t size) {
    int file = memfd_create("gpu", MFD_CLOEXEC);
    if (ftruncate(file, ROUNDED(size)))
        model_violation("the model is out of descriptors");
    return file;
}

/* Takes over the file, if there is one. With no start, it is where the processor sees it. */
static struct allocation *add(enum kind kind, CUdeviceptr start, size_t size, int file) {
    static unsigned long long ids;
    char *bytes = file < 0 ? NULL : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    struct allocation *it = malloc(sizeof *it);
    *it = (struct allocation){
        .next = all, .kind = kind, .start = start ?: (uintptr_t)bytes, .size = size, .bytes = bytes,
        .file = file, .references = 1, .has_access = kind != SEGMENT, .id = model_has("same_ids") ? start : ++ids,
    };
    return all = it;
}

static CUresult discard(struct allocation *it, CUdeviceptr start, enum kind kind) {
    NEED(it && it->start == start && it->kind == kind, INVALID_VALUE);
    if (--it->references)
        return CUDA_SUCCESS;
    struct allocation **link = &all;
    while (*link != it)
        link = &(*link)->next;
    *link = it->next;
    if (it->file >= 0)
        munmap(it->bytes, it->size), close(it->file);
    free(it);
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *start, size_t size, enum kind kind) {
    ENTER;
    NEED(size, INVALID_VALUE);
    NEED(size < ARENA / 8, OUT_OF_MEMORY);
    struct allocation *it = add(kind, kind == PINNED ? 0 : place(size), size, new_file(size));
    memset(it->bytes, 0xcd, size < 4096 ? size : 4096);
    *start = it->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *start, size_t size) { return allocate(start, size, PLAIN); }
CUresult cuMemAllocManaged(CUdeviceptr *start, size_t size, unsigned flags) { return allocate(start, size, MANAGED); }
CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) { return allocate((CUdeviceptr *)start, size, PINNED); }
CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) { return CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void *start) { return CUDA_SUCCESS; }

CUresult cuMemFree(CUdeviceptr start) {
    ENTER;
    model_drain();
    struct allocation *it = model_find(start);
    return discard(it, start, it && it->kind == MANAGED ? MANAGED : PLAIN);
}

CUresult cuMemFreeHost(void *start) {
    ENTER;
    return discard(model_find((uintptr_t)start), (uintptr_t)start, PINNED);
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    ENTER;
    struct allocation *it = model_find(address);
    NEED(it, NOT_FOUND);
    if (start)
        *start = it->start;
    if (size)
        *size = it->size;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **places, CUdeviceptr address) {
    LOCK;
    const struct allocation none = {.kind = RESERVED}, *it = model_find(address) ?: &none;
    const struct allocation *range = it->kind == SEGMENT ? find(address, true) : it;
    bool is_device = it != &none && it->kind != PINNED;
    for (unsigned at = 0; at < count; at++) {
        switch (names[at]) {
#define GIVE(name, type, value)      \
    case CU_POINTER_ATTRIBUTE_##name: \
        *(type *)places[at] = value;  \
        break;
            GIVE(CONTEXT, CUcontext, it == &none || it->kind == SEGMENT ? NULL : model_context)
            GIVE(MEMORY_TYPE, unsigned, is_device ? CU_MEMORYTYPE_DEVICE : it == &none ? 0 : CU_MEMORYTYPE_HOST)
            GIVE(DEVICE_ORDINAL, int, it == &none ? -2 : 0)
            GIVE(BUFFER_ID, unsigned long long, it->id)
            GIVE(IS_MANAGED, unsigned, it->kind == MANAGED)
            GIVE(IS_LEGACY_CUDA_IPC_CAPABLE, unsigned, it->kind == PLAIN)
            GIVE(ALLOWED_HANDLE_TYPES, uint64_t, it->handle_types)
            GIVE(RANGE_START_ADDR, CUdeviceptr, range->start)
            GIVE(RANGE_SIZE, size_t, range->size)
            GIVE(MEMPOOL_HANDLE, void *, NULL)
            GIVE(SYNC_MEMOPS, unsigned, 0)
        default:
            return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *place, CUpointer_attribute name, CUdeviceptr address) {
    unsigned type;
    cuPointerGetAttributes(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, &(void *){&type}, address);
    return type ? cuPointerGetAttributes(1, &name, &place, address) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) {
    LOCK;
    NEED(model_find(address), INVALID_VALUE);
    NEED(model_find(address)->kind != SEGMENT, NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER;
    struct allocation *it = model_find(address);
    NEED(it && it->kind == PLAIN, INVALID_VALUE);
    const struct exported named = {getpid(), it->file, it->start, it->size, it->id, status_of(it->file).st_ino};
    memcpy(memset(handle, 0, sizeof *handle), &named, sizeof named);
    return CUDA_SUCCESS;
}

static int reopen(int process, int file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", process, file);
    return open(path, O_RDWR | O_CLOEXEC);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags) {
    ENTER;
    struct exported named;
    memcpy(&named, &handle, sizeof named);
    NEED(named.process != getpid() && !model_has("no_ipc"), INVALID_CONTEXT);
    for (struct allocation *it = all; it; it = it->next)
        if (it->exporter == named.process && it->theirs < named.start + named.size && named.start < it->theirs + it->size) {
            NEED(it->their_id == named.id, ALREADY_MAPPED);
            *start = it->start;
            it->references++;
            return CUDA_SUCCESS;
        }
    int file = reopen(named.process, named.file);
    if (status_of(file).st_ino != named.inode)
        return close(file), CUDA_ERROR_INVALID_VALUE;
    struct allocation *it = add(OPENED, *start = place(named.size), named.size, file);
    it->exporter = named.process, it->theirs = named.start, it->their_id = named.id;
    model_count("opened_handle");
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
    ENTER;
    return discard(model_find(start), start, OPENED);
}

static CUresult give_handle(CUmemGenericAllocationHandle *handle, int file, int handle_types) {
    struct physical *it = malloc(sizeof *it);
    *it = (struct physical){file, handle_types};
    *handle = (uintptr_t)it;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *how, CUmemAllocationGranularity_flags which) {
    *size = PAGE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *how, unsigned long long flags) {
    NEED(size && size % PAGE == 0, INVALID_VALUE);
    NEED(!(how->requestedHandleTypes & ~FILE_HANDLE), NOT_PERMITTED);
    return give_handle(handle, new_file(size), how->requestedHandleTypes);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    LOCK;
    struct allocation *it = model_find((uintptr_t)address);
    NEED(it && it->kind == SEGMENT, INVALID_VALUE);
    return give_handle(handle, fcntl(it->file, F_DUPFD_CLOEXEC, 0), it->handle_types);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    close(((struct physical *)handle)->file);
    free((void *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    const struct physical *it = (void *)handle;
    NEED(it->handle_types & type, INVALID_VALUE);
    *(int *)file = fcntl(it->file, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file, CUmemAllocationHandleType type) {
    LOCK;
    NEED(type == FILE_HANDLE && status_of((intptr_t)file).st_size && !model_has("no_ipc"), INVALID_VALUE);
    model_count("imported_segment");
    return give_handle(handle, fcntl((intptr_t)file, F_DUPFD_CLOEXEC, 0), 0);
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    LOCK;
    NEED(size && size % PAGE == 0, INVALID_VALUE);
    NEED(size < ARENA / 2, OUT_OF_MEMORY);
    add(RESERVED, *start = place(size), size, -1);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    LOCK;
    for (size_t at = 0; at < size; at += PAGE)
        if (model_find(start + at))
            model_violation("addresses are freed while they are mapped");
    return discard(find(start, true), start, RESERVED);
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    LOCK;
    const struct physical *it = (void *)handle;
    NEED(find(start, true) && find(start, true) == find(start + size - 1, true) && !model_find(start), INVALID_VALUE);
    NEED(offset == 0 && size == (size_t)status_of(it->file).st_size, NOT_SUPPORTED);
    add(SEGMENT, start, size, fcntl(it->file, F_DUPFD_CLOEXEC, 0))->handle_types = it->handle_types;
    return CUDA_SUCCESS;
}

/* Gives whole segments access, or unmaps them. */
static CUresult each_segment(CUdeviceptr start, size_t size, bool unmaps) {
    LOCK;
    for (CUdeviceptr end = start + size; start < end;) {
        struct allocation *it = model_find(start);
        NEED(it && it->kind == SEGMENT && it->start == start && it->size <= end - start, INVALID_VALUE);
        start += it->size;
        it->has_access = true;
        if (unmaps)
            discard(it, it->start, SEGMENT);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *who, size_t count) {
    NEED(count == 1 && who->location.type == CU_MEM_LOCATION_TYPE_DEVICE && who->location.id == 0, INVALID_VALUE);
    return each_segment(start, size, false);
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) { return each_segment(start, size, true); }

/* The dma-buf is the allocation's file, with its position at the start of the range. One file cannot
 * hold several segments, so unlike the driver it refuses those. */
CUresult cuMemGetHandleForAddressRange(void *file, CUdeviceptr start, size_t size, CUmemRangeHandleType type, unsigned long long flags) {
    ENTER;
    struct allocation *it = model_find(start);
    NEED(!model_has("no_dma_buf"), NOT_SUPPORTED);
    NEED(it && (it->kind == PLAIN || it->kind == SEGMENT) && (start | size) % getpagesize() == 0, INVALID_VALUE);
    NEED(start + size <= it->start + ROUNDED(it->size), NOT_SUPPORTED);
    lseek(*(int *)file = reopen(getpid(), it->file), start - it->start, SEEK_SET);
    model_count("exported_dma_buf");
    return CUDA_SUCCESS;
}
