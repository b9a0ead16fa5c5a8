/* A strict model of NVIDIA's driver, built as libcuda.so.1 against the real header.
 *
 * A device address has no access rights, so the processor faults on it. Each allocation is a memory
 * file with a second mapping that only the model uses. Work on a stream waits until it has been asked
 * about twice, freed addresses are used again at once, and calls need a current context.
 *
 * CUDA_MODEL is a list of words that change it:
 *   no_device   cuInit finds none
 *   no_ipc      mapping another process's memory fails
 *   no_dma_buf  the device exports none
 * and that plant errors, which the checks must notice:
 *   same_ids    a new allocation has the id of the last one at its address
 *   hasty       an event has fired as soon as it is recorded
 */
#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

#define PAGE ((size_t)2 << 20)
#define ROUNDED(size) (((size) + PAGE - 1) / PAGE * PAGE)

enum kind { PLAIN, MANAGED, PINNED, OPENED, SEGMENT, RESERVED };

struct allocation {
    struct allocation *next;
    enum kind kind;
    CUdeviceptr start;
    size_t size;
    char *bytes;
    int file, handle_types, references;
    bool has_access;
    unsigned long long id;
    /* For OPENED: whose it is, and where it is there. */
    int exporter;
    CUdeviceptr theirs;
    unsigned long long their_id;
};

extern pthread_mutex_t model_lock;
extern const CUcontext model_context;

bool model_has(const char *word);
bool model_is_current(void);
void model_count(const char *counter);
_Noreturn void model_violation(const char *what);
/* The memory at an address, which a reservation alone is not. */
struct allocation *model_find(CUdeviceptr address);
/* Does all the work that is not waiting for a value. */
void model_drain(void);

static inline void model_unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&model_lock);
}

#define LOCK __attribute__((cleanup(model_unlock))) int locked = pthread_mutex_lock(&model_lock)
#define NEED(condition, error) \
    if (!(condition))          \
    return CUDA_ERROR_##error
#define ENTER \
    LOCK;     \
    NEED(model_is_current(), INVALID_CONTEXT)

#pragma GCC visibility pop
