// The NIC: packets from one context's send buffer into another's receive queue.
#include "nic.h"

#include <endian.h>
#include <hfi1diag/opa_user.h>
#include <stdlib.h>
#include <string.h>

// From the driver's chip.h and common.h.
#define CREDIT_COUNTER_MASK 0x7ff
#define CREDIT_HALTED (1 << 11)
#define CREDIT_THRESHOLD_PERCENT 33
#define RHF_TYPE_SHIFT 12
#define RHF_ICRC_ERROR (1ull << 63)
#define LAST_SEQUENCE 13
#define FIRST_USER_OPCODE 0xc0
#define KDETH_VERSION 1

#define BLOCK (BLOCK_WORDS * 8)
#define PBC_BYTES 8
#define STALL_DROPS 3
#define BITS(word, name) ((word) >> HFI_##name##_SHIFT & HFI_##name##_MASK)

union packet {
    uint64_t words[(HFI_PBC_LENGTHDWS_MASK + 1) / 2];
    struct {
        struct hfi1_pkt_header header;
        uint8_t payload[];
    };
};

static volatile uint64_t *credit_word(const struct file *file) {
    return words(file, CREDITS) + CREDIT_OFFSET / 8;
}

static volatile uint64_t *block(const struct file *file, enum region alias, uint64_t number) {
    return words(file, alias) + number % settings.credits * BLOCK_WORDS;
}

void nic_enable_send(struct file *file) {
    for (long word = 0; word < settings.credits * BLOCK_WORDS; word++)
        words(file, PIO)[word] = words(file, PIO_START)[word] = unwritten;
    file->blocks_sent = file->blocks_returned = *credit_word(file) = 0;
    file->halted = false;
}

void nic_enable_receive(struct file *file) {
    memset(file->regions[HEADERS].memory, 0, file->regions[HEADERS].len);
    memset(file->regions[REGISTERS].memory, 0, PAGE);
    file->headers_written = file->eager_offset = file->stalled = 0;
    file->frozen = false;
}

static void halt(struct file *file) {
    file->halted = true;
    *credit_word(file) |= CREDIT_HALTED;
}

void nic_return_credits(struct file *file) {
    if (file->halted)
        return;
    for (; file->blocks_returned < file->blocks_sent; file->blocks_returned++)
        for (int word = 0; word < BLOCK_WORDS; word++)
            if (block(file, PIO, file->blocks_returned)[word] != unwritten ||
                block(file, PIO_START, file->blocks_returned)[word] != unwritten) {
                violation("a block was written without a credit, or through both aliases");
                halt(file);
                return;
            }
    *credit_word(file) = file->blocks_returned & CREDIT_COUNTER_MASK;
}

void nic_interrupt(struct file *file) {
    file->waiting = false;
    file->interrupted = true;
    call_send(file->socket, &(struct call){.code = CALL_INTERRUPT}, -1);
}

// Stores a payload, and returns the flags that say where; or 0 if every buffer is taken.
static uint64_t place(struct file *file, const uint8_t *payload, long len) {
    volatile uint64_t *registers = words(file, REGISTERS);
    uint64_t index = registers[ur_rcvegrindextail];
    if (file->eager_offset + len > settings.eager_size) {
        index = (index + 1) % settings.eager_buffers;
        if (index == file->eager_head)
            return 0;
        registers[ur_rcvegrindextail] = index;
        file->eager_offset = 0;
    }
    uint64_t offset = file->eager_offset;
    memcpy((char *)file->regions[PAYLOADS].memory + index * settings.eager_size + offset, payload, len);
    file->eager_offset += (len + BLOCK - 1) / BLOCK * BLOCK;
    return 1 << HFI_RHF_USE_EGRBFR_SHIFT | index << HFI_RHF_EGRBFR_INDEX_SHIFT |
           offset / BLOCK << (32 + HFI_RHF_EGRBFR_OFFSET_SHIFT);
}

static void overflow(struct file *file, const char *counter) {
    count(counter);
    if (file->stalled)
        file->stalled--;
}

static void receive(struct file *file, union packet *packet, long payload_len) {
    volatile uint64_t *registers = words(file, REGISTERS);
    if (!file->stalled) {
        // Bits 39:32 are how many packets make an interrupt, which libpsm2 leaves to a timer.
        uint64_t word = registers[ur_rcvhdrhead], packets = word >> 32 & 0xff;
        file->header_head = word ^ packets << 32;
        if (packets)
            count("interrupt_counts");
        file->eager_head = registers[ur_rcvegrindexhead];
        file->stalled = one_in(settings.stall) ? STALL_DROPS : 0;
    }
    const uint64_t entry_dwords = HEADER_ENTRY / 4, head = file->header_head;
    if (head % entry_dwords || head >= settings.headers * entry_dwords ||
        file->eager_head >= (uint64_t)settings.eager_buffers)
        violation("a head register points at no entry");
    uint64_t next = (file->headers_written + 1) % settings.headers * entry_dwords;
    if (next == head) {
        overflow(file, "header_overflows");
        return;
    }

    // Nothing documents where the header lies in its entry, so it moves about.
    uint64_t start = file->headers_written % 9 * 2;
    uint64_t flags = be16toh(packet->header.lrh[2]) | RCVHQ_RCV_TYPE_EAGER << RHF_TYPE_SHIFT |
                     (file->headers_written % LAST_SEQUENCE + 1) << HFI_RHF_SEQ_SHIFT |
                     start << (32 + HFI_RHF_HDRQ_OFFSET_SHIFT);
    if (one_in(settings.corrupt)) {
        count("corrupted");
        ((uint8_t *)packet->words)[sizeof packet->header + payload_len - 1] ^= 0x5a;
        flags |= RHF_ICRC_ERROR;
    }
    if (payload_len) {
        uint64_t where = place(file, packet->payload, payload_len);
        if (!where)
            overflow(file, "eager_overflows");
        flags |= where ? where : (uint64_t)HFI_RHF_TIDERR << 32;
    }
    char *entry = (char *)file->regions[HEADERS].memory + registers[ur_rcvhdrtail] * 4;
    memcpy(entry + start * 4, packet->words + 1, HFI_MESSAGE_HDR_SIZE);
    __atomic_store_n((uint64_t *)(entry + HEADER_ENTRY) - 1, flags, __ATOMIC_RELEASE);
    registers[ur_rcvhdrtail] = next;
    file->headers_written++;
    if (file->waiting) {
        count("interrupts");
        nic_interrupt(file);
    }
}

// What the send context's checks would object to.
static const char *fault_in(const struct file *file, const union packet *packet, long dwords) {
    const struct hfi1_pkt_header *header = &packet->header;
    uint32_t pbc = packet->words[0], lrh = be16toh(header->lrh[0]), bth = be32toh(header->bth[0]);
    uint32_t kdeth = le32toh(header->kdeth.ver_tid_offset);
    uint32_t class = BITS(lrh, LRH_SC) | (pbc >> HFI_PBC_DCINFO_SHIFT & 1) << HFI_PBC_SC4_SHIFT;
    const struct {
        bool found;
        const char *what;
    } checks[] = {
        {!file->partition_key, "context, which has no partition key"},
        {be16toh(header->lrh[2]) != dwords - 1, "LRH length"},
        {BITS(pbc, PBC_VL) != VIRTUAL_LANE, "virtual lane"},
        {BITS(pbc, PBC_INSERTHCRC) || pbc >> HFI_PBC_PACKETBYPASS_SHIFT & 1, "PBC mode"},
        {class != SERVICE_CLASS || BITS(lrh, LRH_SL), "service class or level"},
        {(lrh & 0xf) != HFI_LRH_BTH, "next header"},
        {be16toh(header->lrh[3]) != LID(file->unit), "source LID"},
        {BITS(bth, BTH_OPCODE) < FIRST_USER_OPCODE, "opcode"},
        {(uint16_t)bth != file->partition_key, "partition key"},
        {BITS(be32toh(header->bth[1]), BTH_QP) != KDETH_QP, "queue pair prefix"},
        {BITS(kdeth, KHDR_KVER) != KDETH_VERSION, "KDETH version"},
        {BITS(kdeth, KHDR_TIDCTRL), "TID control"},
        {le16toh(header->kdeth.jkey) != JOB_KEY, "job key"},
    };
    for (size_t index = 0; index < sizeof checks / sizeof *checks; index++)
        if (checks[index].found)
            return checks[index].what;
    return NULL;
}

// A freeze stops every context of a chip, and only the driver's event bit tells of it.
static void freeze(int unit) {
    for (int context = 0; context < FIRST_CONTEXT + CONTEXTS; context++) {
        struct file *file = owners[unit][context];
        if (file) {
            file->halted = file->frozen = true;
            words(file, EVENTS)[EVENTS_OFFSET / 8] |= HFI1_EVENT_FROZEN;
        }
    }
}

static void forward(struct file *file, union packet *packet, long payload_len) {
    static long packets;
    unsigned unit = be16toh(packet->header.lrh[1]) - LID(0);
    unsigned context = be32toh(packet->header.bth[1]) & 0xff;
    count(payload_len ? "packets_with_payload" : "one_block_packets");
    if (settings.fail_after && ++packets >= settings.fail_after) {
        words(file, STATUS)[0] |= HFI1_STATUS_HWERROR;
    } else if (unit >= UNITS || context < FIRST_CONTEXT || context >= FIRST_CONTEXT + CONTEXTS) {
        violation("a packet for LID %u, context %u, which do not exist", unit + LID(0), context);
    } else if (one_in(settings.lose)) {
        count("lost");
    } else if (one_in(settings.halt)) {
        count("halts");
        halt(file);
    } else if (one_in(settings.freeze)) {
        count("freezes");
        freeze(file->unit);
    } else if (owners[unit][context] && !owners[unit][context]->frozen) {
        receive(owners[unit][context], packet, payload_len);
    }
}

// Sends the next packet if all of its blocks have been written.
static bool send_one(struct file *file) {
    static union packet packet;
    uint64_t pbc = *block(file, PIO_START, file->blocks_sent);
    if (file->halted || pbc == unwritten)
        return false;
    long dwords = BITS(pbc, PBC_LENGTHDWS), blocks = (dwords * 4 + BLOCK - 1) / BLOCK;
    long payload_len = dwords * 4 - PBC_BYTES - HFI_MESSAGE_HDR_SIZE;
    const char *fault = "PBC length";
    if (payload_len >= 0 && payload_len <= MTU && blocks <= settings.credits) {
        for (long word = 0; word < blocks * BLOCK_WORDS; word++) {
            long index = word / BLOCK_WORDS;
            volatile uint64_t *from = block(file, index ? PIO : PIO_START, file->blocks_sent + index);
            if ((packet.words[word] = from[word % BLOCK_WORDS]) == unwritten)
                return false;
        }
        fault = fault_in(file, &packet, dwords);
    }
    if (fault) {
        violation("a packet with a bad %s", fault);
        halt(file);
        return false;
    }
    for (long index = 0; index < blocks; index++, file->blocks_sent++)
        for (int word = 0; word < BLOCK_WORDS; word++)
            block(file, index ? PIO : PIO_START, file->blocks_sent)[word] = unwritten;
    forward(file, &packet, payload_len);
    long owed = file->blocks_sent - file->blocks_returned;
    if (pbc >> HFI_PBC_CREDITRETURN_SHIFT & 1 ||
        owed >= settings.credits * CREDIT_THRESHOLD_PERCENT / 100)
        nic_return_credits(file);
    return true;
}

bool device_step(void) {
    bool moved = false;
    for (int unit = 0; unit < UNITS; unit++)
        for (int context = 0; context < FIRST_CONTEXT + CONTEXTS; context++) {
            struct file *file = owners[unit][context];
            for (long sent = 0; file && sent < settings.credits && send_one(file); sent++)
                moved = true;
        }
    return moved;
}
