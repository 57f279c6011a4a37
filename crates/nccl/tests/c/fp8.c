// What the numbers of the 8-bit floats mean.
#include "support.h"

// 0x38 is 1 in OCP's e4m3 and a half in FNUZ, and the largest values are 0x7e and 0x7f.
static void saturate(Rank* me) {
#if defined(__HIP_PLATFORM_AMD__)
  const unsigned expected = 0x40407f40;
#else
  const unsigned expected = 0x40407e40;
#endif
  const union {
    unsigned bits;
    float value;
  } input = {0x38387e38}, output = {expected};
  float* buffer = new_floats(me, 1, input.value, 0);
  OK(ncclAllReduce(buffer, buffer, 4, ncclFloat8e4m3, ncclSum, me->comm, me->stream));
  EXPECT_FLOATS(me, buffer, 1, output.value, 0);
}

CASE(fp8_has_the_encoding_of_the_device) { on_threads(2, saturate); }
