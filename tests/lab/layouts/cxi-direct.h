/* specs/cxi-direct.toml in the terms of ../cxi/pinned.h: by its numbers or, with HPE_HEADERS
 * defined, by HPE's own headers. */
#define REGISTER_FIELDS
#include "probe.h"

#ifdef HPE_HEADERS
#include <time.h>

#include <libcxi.h>

/* Reads a member of `type` as if the word at `e` lay at `offset` in it. */
#define WORD_AS(type, offset, member)            \
  ({                                             \
    type whole = {0};                            \
    memcpy((char *)&whole + (offset), e, 8);     \
    (uint64_t) whole.member;                     \
  })
#define PIN_ENTRY(entry, type, size) ENTRY(entry, type)
#define PIN_FIELD(entry, field, bit, width, read) FIELD(entry, field, read)
#define PIN_VALUE(enumeration, name, number, constant) VALUE(enumeration, name, constant)
#define PIN_REGISTER(block, name, offset, at) REGISTER(block, name, at, 8)
#define PIN_CONSTANT(name, number, constant) _Static_assert((number) == (constant), #name);
#else
#include "../cxi/bits.h"

#define PIN_ENTRY(entry, type, size) \
  struct entry##_bytes { uint8_t bytes[size]; }; ENTRY(entry, struct entry##_bytes)
#define PIN_FIELD(entry, name, bit, width, read) FIELD(entry, name, get(e, (struct field){bit, width}))
#define PIN_VALUE(enumeration, name, number, constant) VALUE(enumeration, name, number)
#define PIN_REGISTER(block, name, offset, at) REGISTER(block, name, offset, 8)
#define PIN_CONSTANT(name, number, constant)
#endif

#include "../cxi/pinned.h"

OWN_ENTRY(note)
OWN_FIELD(note, incarnation)
OWN_FIELD(note, stamp)
OWN_FIELD(note, purpose)
OWN_VALUE(purpose, packet)
OWN_VALUE(purpose, packet_wanting_credit)
OWN_VALUE(purpose, credit)

OWN_ENTRY(iface_address)
OWN_FIELD(iface_address, nid)
OWN_FIELD(iface_address, pid)
OWN_FIELD(iface_address, vni)
