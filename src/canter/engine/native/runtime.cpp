// What all compiled steps share: matrix products, and the loop over a step's tasks.
// Each element of a product is summed in one fixed order, whatever the number of threads.
using word = long long;

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")
#define EACH_SUM UNROLLED for (int i = 0; i < R; ++i) UNROLLED for (int v = 0; v < V; ++v)
#define VECTOR_OF(bytes) __attribute__((vector_size(bytes), aligned(4), may_alias))
typedef float Vector VECTOR_OF(VECTOR_BYTES);
typedef int Bits VECTOR_OF(VECTOR_BYTES);
typedef float Quad VECTOR_OF(16);
typedef float Quads VECTOR_OF(32);
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

constexpr word LANES = VECTOR_BYTES / 4;
// A tile's sums stay in registers: 24 of the 32 that AVX-512 has, or 12 of AVX2's 16.
constexpr word ROWS = 6, VECTORS = VECTOR_BYTES == 64 ? 4 : 2, COLUMNS = VECTORS * LANES;
constexpr word DEPTH = VECTORS == 4 ? 128 : 256;  // of a panel of b, which stays in the first cache
constexpr word HEIGHT = 264;                      // of a block of a, which stays in the second

enum { B_ACROSS = 1, B_DOWN = 2, C_ACROSS = 4, ACCUMULATE = 8, RELU = 16, PAIRS = 32 };

// c [m, n] = a [m, k] @ b [k, n] + bias [n]. An element's place is the sum of two offsets from
// tables, so an image's patches are a matrix as they lie. c is 0 where `gate`, laid out like it, is
// not positive. With PAIRS, each float of a and b is two bfloat16 that are neighbours along k.
struct Product {
  const float *a, *b;
  float* c;
  const float *bias, *gate;
  const int *a_rows, *a_sums, *b_sums, *b_columns, *c_rows, *c_columns;
  word m, n, k, flags;
};

INLINE word least(word a, word b) { return a < b ? a : b; }

INLINE void transpose(Quad (&x)[4]) {
  Quad a = SHUFFLE(x[0], x[1], 0, 4, 1, 5), b = SHUFFLE(x[0], x[1], 2, 6, 3, 7);
  Quad c = SHUFFLE(x[2], x[3], 0, 4, 1, 5), d = SHUFFLE(x[2], x[3], 2, 6, 3, 7);
  x[0] = SHUFFLE(a, c, 0, 1, 4, 5), x[1] = SHUFFLE(a, c, 2, 3, 6, 7);
  x[2] = SHUFFLE(b, d, 0, 1, 4, 5), x[3] = SHUFFLE(b, d, 2, 3, 6, 7);
}

// Two such squares side by side.
INLINE void transpose(Quads (&x)[4]) {
  Quads a = SHUFFLE(x[0], x[1], 0, 8, 1, 9, 4, 12, 5, 13), b = SHUFFLE(x[0], x[1], 2, 10, 3, 11, 6, 14, 7, 15);
  Quads c = SHUFFLE(x[2], x[3], 0, 8, 1, 9, 4, 12, 5, 13), d = SHUFFLE(x[2], x[3], 2, 10, 3, 11, 6, 14, 7, 15);
  x[0] = SHUFFLE(a, c, 0, 1, 8, 9, 4, 5, 12, 13), x[1] = SHUFFLE(a, c, 2, 3, 10, 11, 6, 7, 14, 15);
  x[2] = SHUFFLE(b, d, 0, 1, 8, 9, 4, 5, 12, 13), x[3] = SHUFFLE(b, d, 2, 3, 10, 11, 6, 7, 14, 15);
}

#ifdef __AVX__
// Eight columns of b, each contiguous, whose length is a multiple of four.
INLINE void pack_eight(float* __restrict panel, const float* b, const int* columns, word k) {
  const float* from[8];
  UNROLLED for (int i = 0; i < 8; ++i) from[i] = b + columns[i];
  for (word l = 0; l < k; l += 4) {
    Quads x[4];
    UNROLLED for (int i = 0; i < 4; ++i) {
      Quad low = *(const Quad*)(from[i] + l);
      asm("vinsertf128 $1, %2, %t1, %0" : "=x"(x[i]) : "x"(low), "m"(*(const Quad*)(from[i + 4] + l)));
    }
    transpose(x);
    UNROLLED for (int i = 0; i < 4; ++i) *(Quads*)(panel + (l + i) * COLUMNS) = x[i];
  }
}
#endif

// b as k rows of COLUMNS numbers, with zeros up to the end of the last vector that is read.
static void pack(float* __restrict panel, const Product& p, word vectors) {
  const float* b = p.b;
  const int *sums = p.b_sums, *columns = p.b_columns;
  word k = p.k, n = p.n, j = 0;
  if (p.flags & B_ACROSS && n == COLUMNS) {
    b += columns[0];
    for (word l = 0; l < k; ++l) {
      UNROLLED for (word v = 0; v < VECTORS; ++v)
        ((Vector*)panel)[l * VECTORS + v] = ((const Vector*)(b + sums[l]))[v];
      __builtin_prefetch(b + sums[l] + COLUMNS, 0, 2);  // the next panel's
    }
    return;
  }
  for (word v = n / LANES; v < vectors; ++v)
    for (word l = 0; l < k; ++l) ((Vector*)panel)[l * VECTORS + v] = Vector{};
#ifdef __AVX__
  if (p.flags & B_DOWN && k % 4 == 0)
    for (; j + 8 <= n; j += 8) pack_eight(panel + j, b + sums[0], columns + j, k);
#endif
  if (p.flags & B_ACROSS)
    for (; j + 4 <= n; j += 4)
      for (word l = 0; l < k; ++l)
        *(Quad*)(panel + l * COLUMNS + j) = *(const Quad*)(b + columns[j] + sums[l]);
  else if (p.flags & B_DOWN)
    for (; j + 4 <= n; j += 4) {
      const float* from[4];
      UNROLLED for (int i = 0; i < 4; ++i) from[i] = b + columns[j + i] + sums[0];
      word l = 0;
      for (; l + 4 <= k; l += 4) {
        Quad x[4];
        UNROLLED for (int i = 0; i < 4; ++i) x[i] = *(const Quad*)(from[i] + l);
        transpose(x);
        UNROLLED for (int i = 0; i < 4; ++i) *(Quad*)(panel + (l + i) * COLUMNS + j) = x[i];
      }
      for (; l < k; ++l)
        *(Quad*)(panel + l * COLUMNS + j) = Quad{from[0][l], from[1][l], from[2][l], from[3][l]};
    }
  for (; j < n; ++j)
    for (word l = 0; l < k; ++l) panel[l * COLUMNS + j] = b[columns[j] + sums[l]];
}

template <bool IN_PAIRS>
INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
  if (!IN_PAIRS) return a * b + sum;
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  sum = (Vector)((Bits)a & -65536) * (Vector)((Bits)b & -65536) + sum;
  return (Vector)((Bits)a << 16) * (Vector)((Bits)b << 16) + sum;
#endif
}

// Of one element of c, or of WIDTH that lie side by side.
template <int WIDTH = 1>
INLINE void finish(const Product& p, word at, word column, const float* from) {
  typedef float Floats VECTOR_OF(4 * WIDTH);
  Floats sum = *(const Floats*)from;
  if (p.flags & ACCUMULATE) sum += *(const Floats*)(p.c + at);
  if (p.bias) sum += *(const Floats*)(p.bias + column);
  if (p.flags & RELU) sum = sum < 0 ? Floats{} : sum;
  if (p.gate) sum = *(const Floats*)(p.gate + at) <= 0 ? Floats{} : sum;
  *(Floats*)(p.c + at) = sum;
}

// For a tile at an edge of c, or whose columns are not all neighbours in memory.
static __attribute__((noinline)) void finish_in_runs(
    const Product& shared, const float* sums, word row, word rows) {
  const Product p = shared;
  for (word j = 0, end = 0; j < p.n;) {
    for (++end; end < p.n && p.c_columns[end] == p.c_columns[end - 1] + 1;) ++end;
#define RUNS_OF(width)                                                                        \
  for (; j + width <= end; j += width)                                                        \
    for (word i = 0; i < rows; ++i)                                                           \
      finish<width>(p, p.c_rows[row + i] + p.c_columns[j], j, sums + i * COLUMNS + j);
    RUNS_OF(LANES) RUNS_OF(4) RUNS_OF(1)
  }
}

// The rows from `row` to `end`, R at a time. The last tile repeats a row where it has too few.
template <int R, int V, bool IN_PAIRS>
static __attribute__((noinline)) void tiles(
    const Product& p, const float* panel, word row, word end) {
  for (; row < end; row += R) {
    const float* a[R];
    Vector sums[R][V];
    UNROLLED for (int i = 0; i < R; ++i) {
      a[i] = p.a + p.a_rows[least(row + i, end - 1)];
      UNROLLED for (int v = 0; v < V; ++v) sums[i][v] = Vector{};
    }
    const Vector* b = (const Vector*)panel;
    const int *offset = p.a_sums, *last = offset + p.k;
    _Pragma("GCC unroll 2") do {
      word at = *offset;
      UNROLLED for (int i = 0; i < R; ++i) {
        Vector x = (Vector)(*(const int*)(a[i] + at) + Bits{});
        UNROLLED for (int v = 0; v < V; ++v) sums[i][v] = multiply_add<IN_PAIRS>(x, b[v], sums[i][v]);
      }
      b += VECTORS;
    } while (++offset != last);
    if (!(p.flags & C_ACROSS) || p.n != V * LANES || row + R > end) {
      Vector spilled[R][VECTORS];
      EACH_SUM spilled[i][v] = sums[i][v];
      finish_in_runs(p, (const float*)spilled, row, least(R, end - row));
      continue;
    }
    word down[R], across[V];
    UNROLLED for (int i = 0; i < R; ++i) down[i] = p.c_rows[row + i];
    UNROLLED for (int v = 0; v < V; ++v) across[v] = p.c_columns[v * LANES];
#define AT(base) (*(Vector*)(base + down[i] + across[v]))
    float* c = p.c;
    const float* gate = p.gate;
    if (const Vector* bias = (const Vector*)p.bias) EACH_SUM sums[i][v] += bias[v];
    if (p.flags & ACCUMULATE) {
      if (!(p.flags & RELU) && !gate) {  // one by one, since patches overlap
        EACH_SUM AT(c) += sums[i][v];
        continue;
      }
      EACH_SUM sums[i][v] += AT(c);
    }
    if (p.flags & RELU) EACH_SUM sums[i][v] = (Vector)((Bits)sums[i][v] & ~(sums[i][v] < 0));
    if (gate) EACH_SUM sums[i][v] = (Vector)((Bits)sums[i][v] & ~(AT(gate) <= 0));
    EACH_SUM AT(c) = sums[i][v];
  }
}

template <int V>
INLINE void all_tiles(const Product& p, const float* panel) {
  if (p.flags & PAIRS) return tiles<ROWS, V, true>(p, panel, 0, p.m);
  word left = p.m % ROWS;
  left = left == 5 ? 0 : left == 2 && p.m > 2 ? 8 : left;
  tiles<ROWS, V, false>(p, panel, 0, p.m - left);
  if (left) (left == 1 ? tiles<1, V, false> : tiles<4, V, false>)(p, panel, p.m - left, p.m);
}

// A block of a in slabs of 12 rows, in each of which one term follows another. A large factor that
// lies the other way round would miss the first cache at every term.
struct alignas(64) Slabs {
  static constexpr word WIDTH = 2 * ROWS;
  float numbers[HEIGHT * DEPTH];
  int rows[HEIGHT], sums[DEPTH];

  void take(Product& p) {
    for (word i = 0; i < p.m; ++i) rows[i] = i / WIDTH * WIDTH * p.k + i % WIDTH;
    for (word first = 0; first < p.k; first += 16)
      for (word i = 0; i < p.m; i += WIDTH) {
        word last = least(first + 16, p.k), count = least(WIDTH, p.m - i);
        bool is_run = count == WIDTH;
        for (word row = 1; row < count; ++row) is_run &= p.a_rows[i + row] == p.a_rows[i] + row;
        const float* from = p.a + p.a_rows[i];
        float* to = numbers + rows[i];
        if (is_run)
          for (word l = first; l < last; ++l) __builtin_memcpy(to + l * WIDTH, from + p.a_sums[l], 4 * WIDTH);
        else
          for (word row = 0; row < count; ++row)
            for (word l = first; l < last; ++l) to[l * WIDTH + row] = p.a[p.a_rows[i + row] + p.a_sums[l]];
      }
    for (word l = 0; l < p.k; ++l) sums[l] = l * WIDTH;
    p.a = numbers, p.a_rows = rows, p.a_sums = sums;
  }
};

static __attribute__((noinline)) void in_blocks(const Product w, Slabs* slabs) {
  alignas(64) float panel[DEPTH * COLUMNS];
  for (word i = 0; i < w.m; i += HEIGHT)
    for (word l = 0; l < w.k; l += DEPTH) {
      Product p = w;
      p.a_rows += i, p.c_rows += i, p.m = least(HEIGHT, w.m - i);
      p.a_sums += l, p.b_sums += l, p.k = least(DEPTH, w.k - l);
      if (l) p.flags |= ACCUMULATE;
      if (l + DEPTH < w.k) p.flags &= ~RELU, p.gate = nullptr;
      if (slabs) slabs->take(p);
      for (word j = 0; j < w.n; j += COLUMNS) {
        p.b_columns = w.b_columns + j, p.c_columns = w.c_columns + j, p.n = least(COLUMNS, w.n - j);
        p.bias = w.bias && !l ? w.bias + j : nullptr;
        word vectors = p.n <= LANES ? 1 : p.n <= 2 * LANES ? 2 : VECTORS;
        pack(panel, p, vectors);
        (vectors == 1 ? all_tiles<1> : vectors == 2 ? all_tiles<2> : all_tiles<VECTORS>)(p, panel);
      }
    }
}

extern "C" int by_tiles(const Product* p) { return in_blocks(*p, nullptr), 0; }

extern "C" int by_slabs(const Product* p) {
  Slabs slabs;
  return in_blocks(*p, &slabs), 0;
}

template <int R, int V>
INLINE void in_place(const Product& p) {
  for (word j = 0; j < p.n; j += V * LANES) {
    const float *a[R], *b = p.b + p.b_columns[j];
    Vector sums[R][V];
    UNROLLED for (int i = 0; i < R; ++i) a[i] = p.a + p.a_rows[least(i, p.m - 1)];
    EACH_SUM sums[i][v] = Vector{};
    for (word l = 0; l < p.k; ++l)
      EACH_SUM sums[i][v] += a[i][p.a_sums[l]] * ((const Vector*)(b + p.b_sums[l]))[v];
    Vector spilled[R][V];
    EACH_SUM spilled[i][v] = sums[i][v];
    for (word i = 0; i < p.m; ++i)
      for (word at = 0; at < V * LANES; ++at)
        finish(p, p.c_rows[i] + p.c_columns[j + at], j + at, (const float*)spilled[i] + at);
  }
}

// For up to four rows, which would not pay for packing b. Its rows are contiguous multiples of 64.
extern "C" int by_rows(const Product* whole) {
  const Product p = *whole;
  p.m == 1 ? in_place<1, 4>(p) : p.m == 2 ? in_place<2, 4>(p) : in_place<4, 2>(p);
  return 0;
}

// For one or two rows or columns, where both factors are contiguous along the sum.
extern "C" int by_dots(const Product* whole) {
  const Product p = *whole;
  bool few_rows = p.m <= p.n;
  const float *xs = few_rows ? p.a : p.b, *ys = few_rows ? p.b : p.a;
  const int *x_at = few_rows ? p.a_rows : p.b_columns, *y_at = few_rows ? p.b_columns : p.a_rows;
  word few = least(p.m, p.n), many = p.m + p.n - few;
  for (word first = 0; first < many; first += 4)
    for (word one = 0; one < few; ++one) {
      const float *x = xs + x_at[one], *y[4];
      Vector sums[4] = {};
      UNROLLED for (int i = 0; i < 4; ++i) y[i] = ys + y_at[least(first + i, many - 1)];
      word l = 0;
      for (; l + LANES <= p.k; l += LANES)
        UNROLLED for (int i = 0; i < 4; ++i)
          sums[i] += *(const Vector*)(x + l) * *(const Vector*)(y[i] + l);
      Quad parts[4];
      UNROLLED for (int i = 0; i < 4; ++i) {
        union { Vector whole; Quad quads[LANES / 4]; } sum = {sums[i]};
        parts[i] = sum.quads[0];
        UNROLLED for (int q = 1; q < LANES / 4; ++q) parts[i] += sum.quads[q];
      }
      transpose(parts);
      Quad total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
      for (; l < p.k; ++l) total += x[l] * Quad{y[0][l], y[1][l], y[2][l], y[3][l]};
      UNROLLED for (int i = 0; i < 4; ++i) {
        word row = few_rows ? one : first + i, column = few_rows ? first + i : one;
        if (first + i < many) finish(p, p.c_rows[row] + p.c_columns[column], column, (const float*)&total + i);
      }
    }
  return 0;
}

// Its arguments follow it. With `waits`, all threads finish the tasks before it first.
struct Task {
  int (*run)(const void*);
  word thread, waits, arguments;
};

struct Tasks {
  // Of the OpenMP runtime that PyTorch has loaded, so that its threads serve both.
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  void (*barrier)();
  int (*thread)(), (*team)();
  word threads, count, failed;
};

// While one lives, results under 1.2e-38 become 0. Adam's averages for a dead unit would otherwise
// settle there, where an Intel processor takes a hundred times as long over each number.
struct NoSubnormals {
#ifdef __SSE__
  unsigned before = __builtin_ia32_stmxcsr();
  NoSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8000); }
  ~NoSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

static void take_turns(Tasks* all, word me, word team) {
  NoSubnormals here;
  const Task* task = (const Task*)(all + 1);
  for (word left = all->count; left; --left) {
    if (team > 1 && task->waits) all->barrier();
    if ((team == 1 || task->thread % team == me) && task->run(task + 1))
      __atomic_store_n(&all->failed, 1, __ATOMIC_RELAXED);
    task = (const Task*)((const word*)(task + 1) + task->arguments);
  }
}

static void as_a_member(void* shared) {
  Tasks* all = (Tasks*)shared;
  take_turns(all, all->thread(), all->team());
}

// Returns whether an index was out of bounds.
extern "C" int run_once(Tasks* all) {
  all->failed = 0;
  all->threads > 1 ? all->parallel(as_a_member, all, all->threads, 0) : take_turns(all, 0, 1);
  return all->failed;
}

// An input that is filled from the next row before each run, or one that is copied to it after.
struct Feed {
  char *input, *rows;
  word bytes, is_result;
};

// Returns how many runs were made, or -1. It stops once a watched number is not finite.
extern "C" word run_many(
    Tasks* all, word times, const Feed* feeds, word fed, const float* watched, word count) {
  for (word done = 0; done < times; ++done) {
    for (const Feed* x = feeds; x != feeds + fed; ++x)
      if (!x->is_result) __builtin_memcpy(x->input, x->rows + done * x->bytes, x->bytes);
    if (run_once(all)) return -1;
    for (const Feed* x = feeds; x != feeds + fed; ++x)
      if (x->is_result) __builtin_memcpy(x->rows + done * x->bytes, x->input, x->bytes);
    for (word i = 0; i < count; ++i)
      if (!__builtin_isfinite(watched[i])) return done + 1;
  }
  return times;
}
