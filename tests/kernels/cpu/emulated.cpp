// Runs single ops for a test that cannot load this build, because it is for another processor.
//
// Each request on standard input is: the op's name in 16 bytes; the counts of argument words,
// pointers and memory bytes; the arguments; which of them are offsets into the memory; the memory.
// The answer is the memory.
#include <cstdio>
#include <map>
#include <string>

#include "../../../src/moonlet/kernels/cpu/native/library.cpp"

template <class T> std::vector<T> receive(int64_t count) {
  std::vector<T> items(count);
  if (std::fread(items.data(), sizeof(T), count, stdin) != (size_t)count) std::exit(0);
  return items;
}

int main() {
  const std::map<std::string, Op> ops = {
      {"attention", moonlet_attention}, {"experts", moonlet_experts}, {"linear", moonlet_linear}, {"norm", moonlet_norm},
      {"quantize", moonlet_quantize},   {"rope", moonlet_rope},       {"route", moonlet_route},   {"store", moonlet_store},
      {"embed", moonlet_embed},         {"cos_sin", moonlet_cos_sin},     {"interleave", moonlet_interleave},
      {"refine", moonlet_refine},       {"shorten", moonlet_shorten},   {"embed_packed", moonlet_embed_packed},
      {"convolve", moonlet_convolve},   {"snake", moonlet_snake},     {"sample", moonlet_sample},
      {"causal_conv", moonlet_causal_conv}, {"delta_rule", moonlet_delta_rule}, {"gate", moonlet_gate},
      {"attend_packed", moonlet_attend_packed}, {"tune", moonlet_tune}, {"recode_fp8", moonlet_recode_fp8}};
  for (Team team(1);;) {
    auto name = receive<char>(16);
    auto counts = receive<int64_t>(3);
    auto arguments = receive<int64_t>(counts[0]);
    auto pointers = receive<int64_t>(counts[1]);
    auto memory = receive<char>(counts[2]);
    for (int64_t index : pointers) arguments[index] += (int64_t)memory.data();
    ops.at(name.data()).run((const char*)arguments.data(), team);
    std::fwrite(memory.data(), 1, memory.size(), stdout);
    std::fflush(stdout);
  }
}
