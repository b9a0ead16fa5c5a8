/* What the shim and the device model say to each other, over a Unix socket.
 *
 * The shim sends a uverbs command as it is, or one of the messages below. Each gets an errno back.
 */
#include <stdint.h>

enum { WIRE_OPEN = 0x1000, WIRE_CLOSE, WIRE_STEP };

struct wire_message {
  uint32_t command;
  /* For WIRE_OPEN, the descriptor of the device's memory. For WIRE_STEP, whether every request
   * that was written must have been rung for. */
  int32_t argument;
};

/* What mmap() on the device reaches: doorbell pages, and EFA's rings. */
#define DEVICE_MEMORY (1ul << 30)
