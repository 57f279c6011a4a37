// The one table from which every typed family of calls is made, in the headers and in the library.
//
// A list applies X to each of its types' names and spellings, and passes A along. The PLAIN lists hold no
// typedefs.
#ifndef UNISONO_SHMEM_TYPE_TABLE_H
#define UNISONO_SHMEM_TYPE_TABLE_H

// clang-format off
#define UNISONO_TYPES_REAL(X, A) X(float, float, A) X(double, double, A)
#define UNISONO_TYPES_LONG_DOUBLE(X, A) X(longdouble, long double, A)
#define UNISONO_TYPES_COMPLEX(X, A) X(complexf, unisono_complexf, A) X(complexd, unisono_complexd, A)
#define UNISONO_TYPES_SHORT(X, A) X(short, short, A) X(ushort, unsigned short, A)
#define UNISONO_TYPES_SIGNED(X, A) X(int, int, A) X(long, long, A) X(longlong, long long, A)
#define UNISONO_TYPES_UNSIGNED(X, A) \
  X(uint, unsigned int, A) X(ulong, unsigned long, A) X(ulonglong, unsigned long long, A)

// Atomic operations: the bitwise ones, the arithmetic ones, and fetch, set and swap.
#define UNISONO_TYPES_PLAIN_BITS(X, A) UNISONO_TYPES_UNSIGNED(X, A) X(int32, int32_t, A) X(int64, int64_t, A)
#define UNISONO_TYPES_BITS(X, A) UNISONO_TYPES_PLAIN_BITS(X, A) X(uint32, uint32_t, A) X(uint64, uint64_t, A)
#define UNISONO_TYPES_PLAIN_COUNTER(X, A) UNISONO_TYPES_SIGNED(X, A) UNISONO_TYPES_UNSIGNED(X, A)
#define UNISONO_TYPES_COUNTER(X, A) \
  UNISONO_TYPES_SIGNED(X, A) UNISONO_TYPES_BITS(X, A) X(size, size_t, A) X(ptrdiff, ptrdiff_t, A)
#define UNISONO_TYPES_PLAIN_WORD(X, A) UNISONO_TYPES_REAL(X, A) UNISONO_TYPES_PLAIN_COUNTER(X, A)
#define UNISONO_TYPES_WORD(X, A) UNISONO_TYPES_REAL(X, A) UNISONO_TYPES_COUNTER(X, A)

// Waits and tests.
#define UNISONO_TYPES_PLAIN_WATCHED(X, A) UNISONO_TYPES_SHORT(X, A) UNISONO_TYPES_PLAIN_COUNTER(X, A)
#define UNISONO_TYPES_WATCHED(X, A) UNISONO_TYPES_SHORT(X, A) UNISONO_TYPES_COUNTER(X, A)

// Bitwise reductions.
#define UNISONO_TYPES_PLAIN_MASK(X, A) \
  X(uchar, unsigned char, A) X(ushort, unsigned short, A) X(int8, int8_t, A) X(int16, int16_t, A) \
  UNISONO_TYPES_PLAIN_BITS(X, A)
#define UNISONO_TYPES_MASK(X, A) \
  UNISONO_TYPES_PLAIN_MASK(X, A) X(uint8, uint8_t, A) X(uint16, uint16_t, A) X(uint32, uint32_t, A) \
  X(uint64, uint64_t, A) X(size, size_t, A)

// Transfers and the other collectives. Devices have no long double.
#define UNISONO_TYPES_PLAIN_NUMBER(X, A) \
  X(char, char, A) X(schar, signed char, A) X(uchar, unsigned char, A) UNISONO_TYPES_SHORT(X, A) \
  UNISONO_TYPES_PLAIN_WORD(X, A)
#define UNISONO_TYPES_NUMBER(X, A) \
  X(char, char, A) X(schar, signed char, A) X(short, short, A) UNISONO_TYPES_SIGNED(X, A) \
  X(ptrdiff, ptrdiff_t, A) UNISONO_TYPES_MASK(X, A) UNISONO_TYPES_REAL(X, A)
#define UNISONO_TYPES_PLAIN_STANDARD(X, A) UNISONO_TYPES_PLAIN_NUMBER(X, A) UNISONO_TYPES_LONG_DOUBLE(X, A)
#define UNISONO_TYPES_STANDARD(X, A) UNISONO_TYPES_NUMBER(X, A) UNISONO_TYPES_LONG_DOUBLE(X, A)
#define UNISONO_TYPES_PLAIN_SUMMED(X, A) UNISONO_TYPES_PLAIN_STANDARD(X, A) UNISONO_TYPES_COMPLEX(X, A)
#define UNISONO_TYPES_SUMMED(X, A) UNISONO_TYPES_STANDARD(X, A) UNISONO_TYPES_COMPLEX(X, A)

// The deprecated reductions on active sets.
#define UNISONO_TYPES_OLD_MASK(X, A) X(short, short, A) UNISONO_TYPES_SIGNED(X, A)
#define UNISONO_TYPES_OLD_NUMBER(X, A) \
  UNISONO_TYPES_OLD_MASK(X, A) UNISONO_TYPES_REAL(X, A) UNISONO_TYPES_LONG_DOUBLE(X, A)
#define UNISONO_TYPES_OLD_SUMMED(X, A) UNISONO_TYPES_OLD_NUMBER(X, A) UNISONO_TYPES_COMPLEX(X, A)

// Untyped elements, by their bits and their bytes.
#define UNISONO_TYPES_OLD_SIZED(X, A) X(32, 4, A) X(64, 8, A)
#define UNISONO_TYPES_SIZED(X, A) X(8, 1, A) X(16, 2, A) UNISONO_TYPES_OLD_SIZED(X, A) X(128, 16, A)
// clang-format on

#endif
