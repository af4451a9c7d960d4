// One int8 product without torch, for a processor that only an emulator has. It reads the number
// of rows, the size of the packed weight, that weight and x, and writes the float32 result.
#include <cstdio>
#include <vector>

#include "cpu/int8_linear.h"
#include "cpu/int8_weight.h"
#include "cpu/processor.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace ff::cpu {

// Three workers, one after another.
Index thread_count() { return 3; }
void run_workers(Index workers, void (*work)(Index, Index, void*), void* context) {
  work(0, workers, context);
}
bool may_be_helped() { return false; }

}  // namespace ff::cpu

namespace {

template <class T>
std::vector<T> read_values(ff::Index count) {
  std::vector<T> values(count);
  values.resize(std::fread(values.data(), sizeof(T), count, stdin));
  return values;
}

ff::Matrix matrix(std::vector<float>& values, ff::Index rows, ff::Index cols) {
  return {reinterpret_cast<char*>(values.data()), ff::Dtype::kFloat32, rows, cols, cols, 1};
}

}  // namespace

int main() {
  using namespace ff;
  std::fputs(cpu::uses_int8_dot(cpu::FF_ISA::kLanes) ? "dot" : "plain", stderr);
  for (std::vector<Index> sizes; (sizes = read_values<Index>(2)).size() == 2;) {
    const Index rows = sizes[0];
    std::vector<char> packed = read_values<char>(sizes[1]);
    const cpu::Int8Weight weight(packed.data());
    std::vector<float> x = read_values<float>(rows * weight.inputs), out(rows * weight.outputs);
    const Projection projection{{packed.data(), Dtype::kInt8, weight.outputs, weight.inputs},
                                {matrix(out, rows, weight.outputs)}};
    cpu::FF_ISA::int8_linear({matrix(x, rows, weight.inputs), &projection, 1});
    std::fwrite(out.data(), sizeof(float), out.size(), stdout);
  }
}
