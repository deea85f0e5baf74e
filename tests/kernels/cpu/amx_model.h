// The six AMX instructions that the kernels use, after the pseudo-code in Intel's manual, and with its faults.
//
// With AMX_MOST_ROWS in the environment, it stands for a processor whose tiles are smaller.
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define MOONLET_AMX

namespace moonlet::amx {

inline struct {
  int rows, row_bytes;
  uint8_t data[16][64];
} tiles[8];

inline void require(bool condition, int signal) {
  if (!condition) std::raise(signal);
}

inline bool permitted() { return true; }
inline void release() { std::memset(tiles, 0, sizeof tiles); }

// Byte 0 is the palette, 16 to 47 the bytes in a row of each tile, and 48 to 63 their rows. All else is zero.
inline void configure(const void* shapes) {
  static const int most_rows = std::getenv("AMX_MOST_ROWS") ? std::atoi(std::getenv("AMX_MOST_ROWS")) : 16;
  const auto* bytes = (const uint8_t*)shapes;
  for (int i = 0; i < 64; i++) require(i % 32 / 8 == 2 || i / 8 == 3 || bytes[i] == (i == 0), SIGSEGV);
  release();
  for (int t = 0; t < 8; t++) {
    const int rows = tiles[t].rows = bytes[48 + t], row_bytes = tiles[t].row_bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8;
    require(rows <= most_rows && row_bytes <= 64 && !rows == !row_bytes, SIGSEGV);
  }
}

template <int T> void zero() {
  require(tiles[T].rows, SIGILL);
  std::memset(tiles[T].data, 0, sizeof tiles[T].data);
}

template <int T> void load(const void* from, int64_t stride) {
  zero<T>();
  for (int row = 0; row < tiles[T].rows; row++) std::memcpy(tiles[T].data[row], (const char*)from + row * stride, tiles[T].row_bytes);
}

template <int T> void store(void* to, int64_t stride) {
  require(tiles[T].rows, SIGILL);
  for (int row = 0; row < tiles[T].rows; row++) std::memcpy((char*)to + row * stride, tiles[T].data[row], tiles[T].row_bytes);
}

template <int Sums, int Signed, int Unsigned> void add_dots() {
  static_assert(Sums != Signed && Sums != Unsigned && Signed != Unsigned);
  auto &c = tiles[Sums], &a = tiles[Signed], &b = tiles[Unsigned];
  require(c.rows && c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows, SIGILL);
  for (int m = 0; m < c.rows; m++) {
    for (int n = 0; n < c.row_bytes; n += 4) {
      int32_t sum;
      std::memcpy(&sum, c.data[m] + n, 4);
      for (int k = 0; k < a.row_bytes; k++) sum += (int8_t)a.data[m][k] * b.data[k / 4][n + k % 4];
      std::memcpy(c.data[m] + n, &sum, 4);
    }
  }
}

}  // namespace moonlet::amx
