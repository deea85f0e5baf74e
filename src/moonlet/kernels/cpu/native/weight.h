// How a matrix lies in memory. `panels.py` writes it.
//
// A panel is `lanes` rows of the matrix, interleaved so that each lane of a vector works on its own
// output and no horizontal sum is needed. A unit is what one lane loads at a time:
//
//   panel:  | row 0 | row 1 | ... | row lanes-1 | row 0 | row 1 | ...
//           |<------------ unit 0 ------------->|<------ unit 1 -----
//
//   float32, float16, e4m3   one input
//   bfloat16                 two inputs, widened by one shift and one mask
//   int16                    two inputs
//   e4m3 for integer tiles   four inputs, which `fp8.h` draws
//   codes                    32 bits, which `codes.h` draws
//
// A strip is four panels of consecutive rows. Matrices are padded with rows of zeros to whole strips.
// Values are laid out [panel of its strip][strip][unit][lane], so that a run of strips is four long
// streams far apart. One core reads that a quarter faster than one stream, or than four short ones.
//
// After the values comes a record for each strip. It has those of the scales, offsets, super scales and
// super minimums that the format has, each laid out [group][panel][lane].
//
// If the groups are scattered, an int64 follows the records, which says whether the columns have been sorted by group.
// Then comes a uint16 for each input: the input that each sorted column meets, or else each run of outputs' `g_idx`.
#pragma once

#include "op.h"

namespace moonlet {

constexpr int strip_panels = 4, strip_rows = strip_panels * lanes;

using Strip = Floats[strip_panels];

// Where a strip's first panel starts, and its record.
struct Place {
  const char *values, *scales;
};

// What turns codes into weights; see `WeightFormat`.
struct Coding {
  enum class Offsets : int64_t { none, zero, minimum };

  int64_t bits;
  uint64_t table[2];  // a byte for each code: its level in steps, plus 128. All zero if there is none
  double step;        // what a level of 1 is worth
  int64_t zero;       // the zero point, unless groups have their own
  Offsets offsets;
  Type scale_type, super_type;
  int64_t groups, group_shift, super_shift;  // an input's number shifted so is its group's, or its super scale's
  // Where the parts of a record start; 0 for one that it lacks. The last is an int32 for each panel,
  // the distance from the record to an int16 for each input, which is the input's group.
  int64_t offsets_at, super_scales_at, super_minimums_at, g_idx_at;
  int64_t row_scaled;  // whether it is laid out for `row_scaled_tile.h`

  bool has_table() const { return table[0] || table[1]; }
};

// A stack of matrices of one shape: a layer's experts, or one matrix per head, or just one.
struct Weight {
  const char* values;
  const char* scales;
  Type type;                         // uint8 for all codes
  int64_t strips, inputs;            // of each matrix
  int64_t stream_bytes;              // from a panel to the next of its strip
  int64_t panel_bytes, scale_bytes;  // from a strip to the next
  int64_t matrix_bytes;              // from a matrix to the next
  int64_t integer_inputs;            // whether activations are rounded to blocks
  int64_t hadamard;                  // and go through the Hadamard transform before that
  Coding coding;

  Place at(int64_t matrix, int64_t strip) const {
    return {values + matrix * matrix_bytes + strip * panel_bytes, scales + matrix * matrix_bytes + strip * scale_bytes};
  }

  // Whether each matrix may want its inputs in an order of its own.
  bool sorts_inputs() const { return coding.g_idx_at && integer_inputs; }

  // The input that each column of a matrix meets, or null if its columns have not been sorted.
  const uint16_t* order(int64_t matrix) const {
    const char* after_records = at(matrix, strips).scales;
    return coding.g_idx_at && read<int64_t>(after_records) ? (const uint16_t*)(after_records + sizeof(int64_t)) : nullptr;
  }

  // A stack with scattered groups, as tiles see one of its matrices. Sorted columns have their groups in order. Others
  // give neighbouring inputs different scales, so they are multiplied as floats.
  Weight as_stored(int64_t matrix) const {
    Weight stored = *this;
    if (order(matrix)) stored.coding.g_idx_at = 0;
    else stored.integer_inputs = false;
    return stored;
  }
};

template <int Bytes> INLINE void prefetch(const char* at) {
  UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(at + line, 0, 2);
}

INLINE void prefetch(const char* at, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64) prefetch<64>(at + line);
}

}  // namespace moonlet
