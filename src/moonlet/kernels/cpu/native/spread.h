// A strip of quantized weights unpacked in full, so that many tiles share the work and need not know the format.
#pragma once

#include "units.h"

namespace moonlet {

// What tiles read.
enum class Form {
  packed,
  shorts,    // an int16 for each FP8 value, and the record as it is
  integers,  // a byte for each code, with float32 scales if they are plain, or else `Folded` ones
  units,     // what `with_unit` names: a byte for each code, or e4m3 as it is
  floats,    // float32
};

// The `Codes` of `Form::integers`.
template <bool Wide> struct SpreadCodes : Codes<8> {
  static constexpr bool wide = Wide, spread = true;
};

// It lies in the thread's private memory.
class Spread {
 public:
  Spread(const Weight& source, Form form) : weight(source), source_(source), form_(form) {
    const int64_t count = source.inputs * strip_rows;
    const int64_t wide_bytes = count * (form == Form::floats ? sizeof(float) : form == Form::shorts ? sizeof(int16_t) : 0);
    const int64_t panel_record = form == Form::integers ? source.inputs / 16 * sizeof(Folded) : source.coding.groups * sizeof(Factors);
    floats_ = private_floats((wide_bytes + count + sizeof(SpreadRecord) + strip_panels * panel_record) / sizeof(float));
    bytes_ = (char*)floats_ + wide_bytes;
    record_ = bytes_ + count;
    unit_stream_bytes_ = source.type == Type::e4m3 ? source.stream_bytes : count / strip_panels;
    weight.stream_bytes = wide_bytes ? wide_bytes / strip_panels : unit_stream_bytes_;
  }

  Weight weight;  // for the tiles

  __attribute__((noinline)) Place fill(Place strip) const {
    if (form_ == Form::shorts) return {widen_to_shorts(strip.values), strip.scales};
    if (source_.type != Type::e4m3) {
      with_codes(source_.coding, [&](auto codes) { unpack<decltype(codes)>(strip.values); });
      fill_record(strip.scales);
      strip = {bytes_, record_};
    }
    if (form_ != Form::floats) return strip;
    with_unit(source_, [&](auto element) { widen<decltype(element)>(strip); });
    return {(const char*)floats_, nullptr};
  }

  // Fetches one of `parts` parts of a packed strip, which the tiles of a spread one do not.
  __attribute__((noinline)) void prefetch_part(Place strip, int part, int parts) const {
    auto fetch = [&](const char* start, int64_t bytes) {
      for (int64_t at = part * 64; at < bytes; at += parts * 64) prefetch<64>(start + at);
    };
    for (int p = 0; p < strip_panels; p++) fetch(strip.values + p * source_.stream_bytes, source_.panel_bytes);
    fetch(strip.scales, source_.scale_bytes);
  }

 private:
  template <class Codes> void unpack(const char* values) const {
    const Ints table = repeat_16_bytes(source_.coding.table);
    char* to = bytes_;
    for (int p = 0; p < strip_panels; p++) {
      const char* from = values + p * source_.stream_bytes;
      for (const char* end = from + source_.panel_bytes; from < end; from += Codes::group_bytes) {
        Ints fours[group_size / 4];
        UNROLL for (int step = 0; step < group_size / 4; step++) fours[step] = Codes::four(from, step, table);
        UNROLL for (Ints four : fours) write(to, four), to += sizeof(Ints);
      }
    }
  }

  const char* widen_to_shorts(const char* values) const {
    char* to = (char*)floats_;
    for (int p = 0; p < strip_panels; p++) {
      const char* from = values + p * source_.stream_bytes;
      for (const char* end = from + source_.panel_bytes; from < end; from += sizeof(Ints)) {
        const Ints twos[] = {RecodedFp8::two(from, 0), RecodedFp8::two(from, 1)};
        UNROLL for (Ints two : twos) write(to, two), to += sizeof(Ints);
      }
    }
    return (const char*)floats_;
  }

  void fill_record(const char* packed) const {
    const Coding& coding = source_.coding;
    if (form_ != Form::integers) {
      auto* record = (SpreadRecord*)record_;
      for (int p = 0; coding.g_idx_at && p < strip_panels; p++) record->g_idx[p] = (const int16_t*)(packed + read<int32_t>(packed + coding.g_idx_at + 4 * p));
      widen_all(packed, coding.group_shift, coding.groups << coding.group_shift, record->factors());
    } else if (is_plain(coding)) {
      with_float_type(coding.scale_type, [&](auto scale) {
        float* to = (float*)record_;
        for (int64_t i = 0, end = coding.groups * strip_rows; i < end; i += lanes) store(to + i, load((const decltype(scale)*)packed + i));
      });
    } else {
      widen_all(packed, parts_of(coding) == 2 ? 4 : 5, source_.inputs, (Folded*)record_);
    }
  }

  template <class Out> void widen_all(const char* packed, int shift, int64_t inputs, Out* out) const {
    for (int p = 0; p < strip_panels; p += 2) scale_widener<Out>(source_.coding)(source_.coding, packed, p, shift, 0, inputs, out);
  }

  template <class Element> void widen(Place strip) const {
    using U = Unit<Element>;
    float* to = floats_;
    for (int p = 0; p < strip_panels; p++) {
      const char* at = strip.values + p * unit_stream_bytes_;
      for (int64_t k = 0, inputs = source_.inputs; k < inputs; k += U::inputs, at += U::bytes * lanes) {
        const U unit(source_, strip, k);
        Floats values[U::inputs];
        UNROLL for (int i = 0; i < U::inputs; i++) values[i] = unit.value(at, p, i);
        UNROLL for (Floats value : values) store(to, value), to += lanes;
      }
    }
  }

  const Weight& source_;
  const Form form_;
  float* floats_;
  char *bytes_, *record_;
  int64_t unit_stream_bytes_;
};

}  // namespace moonlet
