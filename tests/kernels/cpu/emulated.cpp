// Runs single ops for a test that cannot load this build, because it is for another processor.
//
// Each request on standard input is: the op's place in `OPS`; the counts of argument words,
// pointers and memory bytes; the arguments; which of them are offsets into the memory; the memory.
// The answer is the memory.
#include <cstdio>

#include "../../../src/moonlet/kernels/cpu/native/library.cpp"

template <class T> std::vector<T> receive(int64_t count) {
  std::vector<T> items(count);
  if (std::fread(items.data(), sizeof(T), count, stdin) != (size_t)count) std::exit(0);
  return items;
}

int main() {
  const Op ops[] = {OPS};  // the test reads their names from library.cpp
  for (Team team(1);;) {
    auto index = receive<int64_t>(1);
    auto counts = receive<int64_t>(3);
    auto arguments = receive<int64_t>(counts[0]);
    auto pointers = receive<int64_t>(counts[1]);
    auto memory = receive<char>(counts[2]);
    for (int64_t pointer : pointers) arguments[pointer] += (int64_t)memory.data();
    ops[index[0]].run((const char*)arguments.data(), team);
    std::fwrite(memory.data(), 1, memory.size(), stdout);
    std::fflush(stdout);
  }
}
