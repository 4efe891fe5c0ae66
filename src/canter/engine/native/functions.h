// The functions that generated loops call. Those of float have no branch and call no library, so
// that the loops vectorise. Each is within a relative 5e-7 of the true value.
using word = long long;
using u8 = unsigned char;
#define INLINE static inline __attribute__((always_inline))
#define FMA __builtin_fmaf
#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

INLINE int bits(float x) { int y; __builtin_memcpy(&y, &x, 4); return y; }
INLINE float from_bits(int x) { float y; __builtin_memcpy(&y, &x, 4); return y; }
// A choice that the compiler cannot turn into a jump.
INLINE float pick(bool first, float a, float b) {
  int mask = -(int)first;
  return from_bits((bits(a) & mask) | (bits(b) & ~mask));
}
template <typename T>
INLINE T pick(bool first, T a, T b) { return first ? a : b; }
INLINE float within(float x, float low, float high) { return pick(x < low, low, pick(x > high, high, x)); }

INLINE float widen(unsigned short x) { return from_bits(x << 16); }
INLINE unsigned short narrow(float x) { return bits(x) >> 16; }
INLINE float to_bfloat16(float x) {  // to the nearest, and ties to even
  return pick(x != x, NOT_A_NUMBER, from_bits((bits(x) + 0x7fff + (bits(x) >> 16 & 1)) & -65536));
}

// Taylor's series of exp(r) - 1, for |r| up to log(2) / 2.
INLINE float small_expm1(float r) {
  float p = FMA(FMA(FMA(1.f / 5040, r, 1.f / 720), r, 1.f / 120), r, 1.f / 24);
  return FMA(FMA(FMA(p, r, 1.f / 6), r, .5f), r * r, r);
}

INLINE float exp_(float x) {
  x = within(x, -104.f, 89.f);
  float shifted = FMA(x, 1.442695041f, 0x1.8p23f), k = shifted - 0x1.8p23f;
  float r = FMA(k, 1.904654323e-9f, FMA(k, -0.6931471825f, x));
  int power = bits(shifted) - bits(0x1.8p23f), half = power >> 1;  // in two, to reach the subnormals
  return (1 + small_expm1(r)) * from_bits((half + 127) << 23) * from_bits((power - half + 127) << 23);
}

INLINE float expm1_(float x) { return pick(__builtin_fabsf(x) < .34f, small_expm1(x), exp_(x) - 1); }

// log(m 2^e) = e log(2) + 2 atanh((m - 1) / (m + 1)), with m between the roots of 1/2 and 2.
INLINE float log_(float x) {
  bool tiny = x < 0x1p-126f;
  int raw = bits(x * pick(tiny, 0x1p24f, 1.f)), e = (raw - bits(0.70710678f)) >> 23;
  float m = from_bits(raw - (e << 23)), s = (m - 1) / (m + 1), z = s * s;
  float series = FMA(FMA(FMA(FMA(2.f / 9, z, 2.f / 7), z, 2.f / 5), z, 2.f / 3), z * s, 2 * s);
  float y = FMA((float)e - pick(tiny, 24.f, 0.f), 0.6931471825f, series);
  return pick((x > 0) & (x < INF), y, pick(x == 0, -INF, pick(x < 0, NOT_A_NUMBER, x)));
}

INLINE float log1p_(float x) {
  float u = 1 + x;
  return pick((u == 1) | (u == INF), x, log_(u) * (x / (u - 1)));
}

// A minimax fit of tanh(x) / x as a ratio of polynomials in x².
INLINE float tanh_(float x) {
  x = within(x, -9.f, 9.f);
  float z = x * x;
  float above = FMA(FMA(FMA(1.341982229e-08f, z, 2.066126247e-05f), z, 3.498996055e-03f), z, 1.338398025e-01f);
  float below = FMA(FMA(FMA(7.804729417e-07f, z, 3.291038348e-04f), z, 2.589020628e-02f), z, 4.671730173e-01f);
  return within(x * FMA(above, z, 1) / FMA(below, z, 1), -1.f, 1.f);
}

// sin(x + phase π). From 2^50 on, where floats are 10^8 apart, it is only some number in [-1, 1].
INLINE float sine(float x, double phase) {
  double turns = __builtin_rint(__builtin_fma(x, 0.3183098861837907, phase)), k = turns - phase;
  float r = __builtin_fma(k, -1.2246467991473532e-16, __builtin_fma(k, -3.141592653589793, x));
  float odd = turns - 2 * __builtin_rint(turns / 2);
  r = within(pick(odd != 0, -r, r), -2.f, 2.f);
  float z = r * r, p = FMA(FMA(1.f / 6227020800, z, -1.f / 39916800), z, 1.f / 362880);
  return within(FMA(FMA(FMA(FMA(p, z, -1.f / 5040), z, 1.f / 120), z, -1.f / 6), z * r, r), -1.f, 1.f);
}
INLINE float sin_(float x) { return sine(x, 0); }
INLINE float cos_(float x) { return sine(x, .5); }

// Taylor's series near 0, and formula 7.1.26 of Abramowitz and Stegun beyond.
INLINE float erf_(float x) {
  float size = __builtin_fabsf(x), z = x * x, t = 1 / FMA(size, 0.3275911f, 1);
  float near = FMA(FMA(FMA(FMA(1.f / 685440, z, -1.f / 75600), z, 1.f / 9360), z, -1.f / 1320), z, 1.f / 216);
  near = 1.128379167f * x * FMA(FMA(FMA(FMA(near, z, -1.f / 42), z, .1f), z, -1.f / 3), z, 1);
  float far = FMA(FMA(FMA(FMA(1.061405429f, t, -1.453152027f), t, 1.421413741f), t, -0.284496736f), t, 0.254829592f);
  return pick(size < .9f, near, __builtin_copysignf(1 - far * t * exp_(-z), x));
}

// An index that is out of bounds is reported, and stands for 0 meanwhile.
INLINE word checked(word index, word size, int& failed) {
  bool outside = (unsigned long long)index >= (unsigned long long)size;
  failed |= outside;
  return outside ? 0 : index;
}

// So is a division of integers by zero.
INLINE word quotient(word a, word b, int& failed) {
  failed |= b == 0;
  return b == 0 ? 0 : b == -1 ? -a : a / b;
}
