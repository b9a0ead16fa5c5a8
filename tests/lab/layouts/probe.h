/* Compares a spec with a vendor's header, bit by bit.
 *
 * layouts/NAME.h uses the macros below to say, in the vendor's terms, what each item of
 * specs/NAME.toml is. The example layout_probe writes the main() that calls them all. An item that
 * either side lacks is a compile error: an undeclared function, or an unused one.
 */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static unsigned agreed, unchecked, failed;

static inline void judge(const char *name, int agrees) {
  if (!agrees) printf("MISMATCH  %s\n", name);
  ++*(agrees ? &agreed : &failed);
}

static inline int verdict(void) {
  printf("%u items agree, %u do not, %u are not in the header\n", agreed, failed, unchecked);
  return failed > 0 || agreed == 0;
}

/* The value that the spec reads when only bit `place` of the entry is set. */
static inline uint64_t value_at(const unsigned *places, unsigned width, unsigned place) {
  for (unsigned bit = 0; bit < width; bit++)
    if (places[bit] == place) return UINT64_C(1) << bit;
  return 0;
}

static inline void set_only(void *entry, size_t size, unsigned place) {
  memset(entry, 0, size);
  ((unsigned char *)entry)[place / 8] = (unsigned char)(1u << place % 8);
}

/* The entry is the vendor's `type`. */
#define ENTRY(entry, type) \
  typedef type entry##_t;  \
  static void entry_##entry(size_t size) { judge(#entry, size == sizeof(type)); }

/* `read` gives the field's value from `e`, a pointer to the vendor's type. Every bit of the entry
 * is tried, so a field that is too narrow fails too. */
#define FIELD(entry, field, read)                                                \
  static void field_##entry##__##field(const unsigned *places, unsigned width) { \
    int agrees = 1;                                                              \
    for (unsigned place = 0; place < 8 * sizeof(entry##_t); place++) {           \
      entry##_t image, *e = &image;                                              \
      set_only(e, sizeof image, place);                                          \
      agrees &= (uint64_t)(read) == value_at(places, width, place);              \
    }                                                                            \
    judge(#entry "." #field, agrees);                                            \
  }

/* `write` stores `v` in the field of the zeroed `e`, for a header that has only an encoder. */
#define ENCODED(entry, field, bits, write)                                       \
  static void field_##entry##__##field(const unsigned *places, unsigned width) { \
    int agrees = width == (bits);                                                \
    for (unsigned bit = 0; agrees && bit < width; bit++) {                       \
      entry##_t image, expected, *e = &image;                                    \
      const uint64_t v = UINT64_C(1) << bit;                                     \
      memset(e, 0, sizeof image);                                                \
      write;                                                                     \
      agrees = places[bit] < 8 * sizeof image;                                   \
      if (agrees) set_only(&expected, sizeof expected, places[bit]);             \
      agrees = agrees && memcmp(e, &expected, sizeof image) == 0;                \
    }                                                                            \
    judge(#entry "." #field, agrees);                                            \
  }

/* The byte array lies `at` an offset and is `length` long. */
#define BYTES(entry, field, at, length)                              \
  static void bytes_##entry##__##field(size_t offset, size_t size) { \
    judge(#entry "." #field, offset == (at) && size == (length));    \
  }

/* The enum's value is the vendor's `constant`. */
#define VALUE(enumeration, name, constant)                    \
  static void value_##enumeration##__##name(uint64_t value) { \
    judge(#enumeration "." #name, value == (constant));       \
  }

/* The register lies `at` an offset in its block and is `length` long. A file that defines
 * REGISTER_FIELDS also describes the fields of each, as those of an entry called BLOCK_NAME. */
#define REGISTER(block, name, at, length)                              \
  static void register_##block##__##name(size_t offset, size_t size) { \
    judge(#block "." #name, offset == (at) && size == (length));       \
  }

static inline void pass_over(const char *name, const char *why) {
  printf("unchecked %s: %s\n", name, why);
  unchecked++;
}

/* The header says nothing of this field or register. */
#define UNCHECKED_FIELD(entry, field, why)                                       \
  static void field_##entry##__##field(const unsigned *places, unsigned width) { \
    (void)places, (void)width;                                                   \
    pass_over(#entry "." #field, why);                                           \
  }

#define UNCHECKED_REGISTER(block, name, why)                           \
  static void register_##block##__##name(size_t offset, size_t size) { \
    (void)offset, (void)size;                                          \
    pass_over(#block "." #name, why);                                  \
  }

/* These are Tautline's own, and no device reads them. */
#define OWN_ENTRY(entry) \
  static void entry_##entry(size_t size) { (void)size; }
#define OWN_FIELD(entry, field) \
  static void field_##entry##__##field(const unsigned *places, unsigned width) { (void)places, (void)width; }
#define OWN_VALUE(enumeration, name) \
  static void value_##enumeration##__##name(uint64_t value) { (void)value; }
