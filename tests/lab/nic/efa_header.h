/* Linux's drivers/infiniband/hw/efa/efa_io_defs.h, and the kernel's words that it needs. */
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
#define BIT(bit) (1u << (bit))
#define GENMASK(high, low) ((~0u >> (31 - (high))) & (~0u << (low)))

#include <efa_io_defs.h>

#define GET(word, field) (((word) & EFA_IO_##field##_MASK) >> __builtin_ctz(EFA_IO_##field##_MASK))
#define PUT(value, field) ((value) << __builtin_ctz(EFA_IO_##field##_MASK))
#define ADDRESS(buffer) ((uint64_t)(buffer).buf_addr_hi << 32 | (buffer).buf_addr_lo)

/* Linux 6.12 lacks these. The values are from rdma-core 65's copy of the header. */
enum { STATUS_UNKNOWN_PEER = 14, STATUS_UNREACHABLE = 15 };
