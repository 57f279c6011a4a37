// Arithmetic on long doubles, which Rust has no type for. Each function leaves its result in `left`.
#include <math.h>

void unisono_long_double_sum(long double* left, const long double* right) { *left += *right; }
void unisono_long_double_product(long double* left, const long double* right) { *left *= *right; }

// As for the other floats, NaN is ignored, and -0 is below +0.
void unisono_long_double_min(long double* left, const long double* right) {
  if (isnan(*left) || *right < *left || (*right == *left && signbit(*right))) *left = *right;
}

void unisono_long_double_max(long double* left, const long double* right) {
  if (isnan(*left) || *right > *left || (*right == *left && signbit(*left))) *left = *right;
}
