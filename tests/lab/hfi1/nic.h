// A model of the Omni-Path 100 NIC and of Linux's hfi1 driver.
//
// It takes nothing from Tautline's specs. Layouts come from the kernel's and libpsm2's headers, and
// the few numbers that neither has from drivers/infiniband/hw/hfi1 in Linux 6.1.
#pragma once

#include <rdma/hfi/hfi1_user.h>

#include "../model/server.h"

#define PAGE 4096
#define FIRST_CONTEXT 8
#define CONTEXTS 64
#define BLOCK_WORDS 8
#define HEADER_ENTRY 128

// The fabric, as hfi1/lib.sh describes it in sysfs. None of these is the value of a default or of
// a field left zero, except the partition key that libpsm2 insists on.
#define LID(unit) (0x121 + (unit))
#define SERVICE_CLASS 18
#define VIRTUAL_LANE 3
#define MTU 8192
#define PARTITION_KEY 0x8001
#define JOB_KEY 0x1234
#define KDETH_QP 0x80

// Where a context's words lie in pages that real contexts share.
#define CREDIT_OFFSET 0x140
#define EVENTS_OFFSET 0x200

// The kernel's `enum mmap_types`.
enum region {
    PIO = 1,
    PIO_START,
    CREDITS,
    HEADERS,
    PAYLOADS,
    REGISTERS,
    EVENTS,
    STATUS,
    SDMA_COMPLETIONS = 13,
    REGIONS
};

struct settings {
    long credits, headers, eager_buffers, eager_size, contexts, chip, flags;
    // Faults, each of which strikes one packet in so many.
    long lose, corrupt, halt, freeze;
    // Likewise: the receiver seems to stop reading, until a queue has overflowed.
    long stall;
    // The device fails for good after so many packets.
    long fail_after;
};
extern struct settings settings;

// An open device file, and the send and receive contexts that it may own.
struct file {
    int unit, socket;
    int context; // 0 until one is assigned.
    uint16_t partition_key;
    struct {
        void *memory;
        size_t len;
        int fd;
    } regions[REGIONS];

    uint64_t blocks_sent, blocks_returned;
    bool halted, frozen;

    uint64_t headers_written;
    long eager_offset;
    uint64_t header_head, eager_head; // As last read from the registers.
    int stalled;                      // The packets still to drop before they are read again.
    bool waiting, interrupted;
};

extern struct file *owners[UNITS][FIRST_CONTEXT + CONTEXTS];

static inline volatile uint64_t *words(const struct file *file, enum region region) {
    return file->regions[region].memory;
}

void nic_enable_send(struct file *file);
void nic_enable_receive(struct file *file);
void nic_return_credits(struct file *file);
void nic_interrupt(struct file *file);
