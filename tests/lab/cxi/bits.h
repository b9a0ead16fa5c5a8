// Little-endian runs of bits.
#pragma once

#include <stdint.h>

struct field {
    unsigned bit, width;
};

static inline uint64_t get(const void *entry, struct field field) {
    const uint8_t *bytes = entry;
    uint64_t value = 0;
    for (unsigned bit = 0, at = field.bit; bit < field.width; bit++, at++)
        value |= (uint64_t)(bytes[at / 8] >> at % 8 & 1) << bit;
    return value;
}

static inline void set(void *entry, struct field field, uint64_t value) {
    uint8_t *bytes = entry;
    for (unsigned bit = 0, at = field.bit; bit < field.width; bit++, at++)
        bytes[at / 8] = (bytes[at / 8] & ~(1 << at % 8)) | (value >> bit & 1) << at % 8;
}
