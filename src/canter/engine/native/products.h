// Small matrix products. A BLAS spends longer on dispatch and packing than these take.
// For one number of threads, each element is summed in one fixed order.
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace canter {

using Vector = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vector::size();
constexpr int64_t ROWS = 6, COLUMNS = 2 * LANES;  // of a tile, whose sums stay in 12 registers
constexpr int64_t DEPTH = 256;                    // of a panel, which stays in the first cache
constexpr int64_t THREADS_FROM = 1 << 18;         // multiply-adds

struct Matrix {
  float* data;
  int64_t down, across;  // the strides
  float* at(int64_t row, int64_t column) const { return data + row * down + column * across; }
  Matrix from(int64_t row, int64_t column) const { return {at(row, column), down, across}; }
};

static inline Vector load(Matrix x, int64_t count) {
  if (x.across == 0) return Vector(*x.data);
  if (x.across == 1) return count >= LANES ? Vector::loadu(x.data) : Vector::loadu(x.data, count);
  float lanes[LANES] = {};
  for (int64_t j = 0; j < std::min(count, LANES); ++j) lanes[j] = *x.at(0, j);
  return Vector::loadu(lanes);
}

static inline void store(Matrix x, Vector value, int64_t count) {
  if (x.across == 1 && count >= LANES) return value.store(x.data);
  float lanes[LANES];
  value.store(lanes);
  for (int64_t j = 0; j < std::min(count, LANES); ++j) *x.at(0, j) = lanes[j];
}

// The first `width` columns of b, as `depth` rows of COLUMNS numbers.
static void pack(float* panel, Matrix b, int64_t depth, int64_t width) {
  if (b.across == 1 && width == COLUMNS) {
    for (int64_t k = 0; k < depth; ++k) {
      Vector::loadu(b.at(k, 0)).store(panel + k * COLUMNS);
      Vector::loadu(b.at(k, LANES)).store(panel + k * COLUMNS + LANES);
      __builtin_prefetch(b.at(k, COLUMNS), 0, 2);  // the next panel's
    }
    return;
  }
  for (int64_t j = 0; j < width; j += LANES) {
    int64_t k = 0;
    if (b.down == 1 && width - j >= LANES)
      for (; k + LANES <= depth; k += LANES)
        at::vec::transpose_mxn<float, LANES, LANES>(
            b.at(k, j), b.across, panel + k * COLUMNS + j, COLUMNS);
    for (; k < depth; ++k) load(b.from(k, j), width - j).store(panel + k * COLUMNS + j);
  }
}

// R rows and up to V vectors of `c = start + a @ panel`. `start` may have no data.
template <int R, int V>
static void tile(Matrix c, Matrix start, Matrix a, const float* panel, int64_t depth, int64_t width) {
  Vector sums[R][V];
#pragma GCC unroll 12
  for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Vector(0.0f);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    Vector row[V];
#pragma GCC unroll 2
    for (int v = 0; v < V; ++v) row[v] = Vector::loadu(panel + k * COLUMNS + v * LANES);
#pragma GCC unroll 12
    for (int i = 0; i < R * V; ++i)
      sums[i / V][i % V] = at::vec::fmadd(Vector(*a.at(i / V, k)), row[i % V], sums[i / V][i % V]);
  }
  if (width == V * LANES && c.across == 1 && (!start.data || start.across == 1)) {
#pragma GCC unroll 12
    for (int i = 0; i < R * V; ++i) {
      Vector sum = sums[i / V][i % V];
      if (start.data) sum = sum + Vector::loadu(start.at(i / V, i % V * LANES));
      sum.store(c.at(i / V, i % V * LANES));
    }
    return;
  }
  float edge[R][V * LANES];
#pragma GCC unroll 12
  for (int i = 0; i < R * V; ++i) sums[i / V][i % V].store(edge[i / V] + i % V * LANES);
#pragma GCC unroll 1
  for (int i = 0; i < R; ++i)
#pragma GCC unroll 1
    for (int64_t j = 0; j < width; ++j)
      *c.at(i, j) = start.data ? edge[i][j] + *start.at(i, j) : edge[i][j];
}

static inline Matrix from(Matrix start, int64_t row, int64_t column) {
  return start.data ? start.from(row, column) : start;
}

template <int V>
static void tiles(Matrix c, Matrix start, Matrix a, const float* panel, int64_t m, int64_t depth,
                  int64_t width) {
  for (int64_t i = 0; i < m;) {
    int64_t left = m - i, rows = left >= ROWS && left != 8 ? ROWS : left >= 4 ? 4 : 1;
    auto each = rows == ROWS ? tile<ROWS, V> : rows == 4 ? tile<4, V> : tile<1, V>;
    each(c.from(i, 0), from(start, i, 0), a.from(i, 0), panel, depth, width);
    i += rows;
  }
}

static void by_panels(Matrix c, Matrix start, Matrix a, Matrix b, int64_t m, int64_t n, int64_t k) {
  alignas(64) float panel[DEPTH * COLUMNS];
  // A narrow factor that is read down its columns is reused from the first cache, 64 rows at a time.
  int64_t most = a.across > 1 && m <= 128 ? 64 : DEPTH;
  for (int64_t done = 0; done < k; done += most)
    for (int64_t j = 0; j < n; j += COLUMNS) {
      int64_t depth = std::min(most, k - done), width = std::min(COLUMNS, n - j);
      pack(panel, b.from(done, j), depth, width);
      auto each = width > LANES ? tiles<2> : tiles<1>;
      each(c.from(0, j), from(done ? c : start, 0, j), a.from(0, done), panel, m, depth, width);
    }
}

// For few rows or few columns, where both factors are contiguous along the sum.
static void by_dots(Matrix c, Matrix start, Matrix a, Matrix b, int64_t m, int64_t n, int64_t k) {
  for (int64_t i = 0; i < m; ++i)
    for (int64_t j = 0; j < n; ++j) {
      const float *x = a.at(i, 0), *y = b.at(0, j);
      Vector even(0.0f), odd(0.0f);
      for (int64_t l = 0; l < k; l += COLUMNS) {
        even = at::vec::fmadd(Vector::loadu(x + l), Vector::loadu(y + l), even);
        odd = at::vec::fmadd(Vector::loadu(x + l + LANES), Vector::loadu(y + l + LANES), odd);
      }
      float sum = at::vec::vec_reduce_all<float>(std::plus<Vector>(), even + odd);
      *c.at(i, j) = start.data ? sum + *start.at(i, j) : sum;
    }
}

// c [m, n] = start + a [m, k] @ b [k, n]. Threads share out the longest axis. That is usually the
// batch, which the loops around a product share out alike, so its rows stay with one core.
static void multiply(Matrix c, Matrix start, Matrix a, Matrix b, int64_t m, int64_t n, int64_t k) {
  bool dots = std::min(m, n) < 4 && a.across == 1 && b.down == 1 && k % COLUMNS == 0;
  auto each = dots ? by_dots : by_panels;
  if (THREADS == 1 || std::max(m, ROWS) * std::max(n, LANES) * k < THREADS_FROM)
    return each(c, start, a, b, m, n, k);
  bool by_sums = k >= 4 * std::max(m, n), by_rows = m >= n;
  int64_t whole = by_sums ? k : by_rows ? m : n;
  int64_t share = ((whole - 1) / (THREADS * COLUMNS) + 1) * COLUMNS, parts = (whole - 1) / share + 1;
  std::vector<float> partial(by_sums ? (parts - 1) * m * n : 0);
#pragma omp parallel for num_threads(THREADS)
  for (int64_t part = 0; part < parts; ++part) {
    int64_t at = part * share, count = std::min(share, whole - at);
    if (by_sums && part)
      each({&partial[(part - 1) * m * n], n, 1}, {}, a.from(0, at), b.from(at, 0), m, n, count);
    else if (by_sums)
      each(c, start, a, b, m, n, count);
    else if (by_rows)
      each(c.from(at, 0), from(start, at, 0), a.from(at, 0), b, count, n, k);
    else
      each(c.from(0, at), from(start, 0, at), a, b.from(0, at), m, count, k);
  }
  for (const float* sum = partial.data(); sum != partial.data() + partial.size();)
    for (int64_t i = 0; i < m; ++i)
      for (int64_t j = 0; j < n; ++j) *c.at(i, j) += *sum++;
}

}  // namespace canter
