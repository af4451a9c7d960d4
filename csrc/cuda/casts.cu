// Several matrices' casts in one launch.
#include "cuda/pack.cuh"

namespace ff::cuda {
namespace {

constexpr int kThreads = 256, kPacksEach = 4;

struct Parameters {
  Cast casts[Cast::kMostAtOnce];
  unsigned blocks[Cast::kMostAtOnce];
};

FF_INLINE bool is_wide(const Cast& cast) { return is_packable(cast.from) && is_packable(cast.to); }

template <int W>
FF_DEVICE void cast_part(const Cast& cast, unsigned block) {
  const unsigned across = cast.to.cols / W, first = block * kThreads * kPacksEach + threadIdx.x;
  Fetched<W> bits[kPacksEach] = {};
  const auto each_pack_of = [&](const Matrix& m, auto body) {
    unrolled<kPacksEach>([&](int p) {
      const unsigned pack = first + p * kThreads, row = pack / across, col = pack % across * W;
      if (row < m.rows && col < m.cols) body(p, row, col);
    });
  };
  each_pack_of(cast.from,
               [&](int p, Index row, Index col) { bits[p] = fetch<W>(cast.from, row, col); });
  each_pack_of(cast.to, [&](int p, Index row, Index col) {
    Pack<W> values = decode(bits[p], cast.from.dtype);
    unrolled<W>([&](int i) { values[i] *= cast.factor; });
    store(cast.to, row, col, values);
  });
}

__global__ void __launch_bounds__(kThreads) casts(const __grid_constant__ Parameters parameters) {
  follow_previous_kernel();
  unsigned index = 0, block = blockIdx.x;
  FF_ROLLED
  while (block >= parameters.blocks[index]) block -= parameters.blocks[index++];
  const Cast& cast = parameters.casts[index];
  is_wide(cast) ? cast_part<kWide>(cast, block) : cast_part<1>(cast, block);
}

}  // namespace

void run(std::span<const Cast> all, Context& context) {
  require(all.size() <= Cast::kMostAtOnce, "there are too many casts");
  Parameters parameters{};
  Index blocks = 0;
  for (int index = 0; Cast cast : all) {
    if (cast.to.col_stride != 1) cast = {cast.from.transposed(), cast.to.transposed(), cast.factor};
    const Index packs = cast.to.rows * cast.to.cols / (is_wide(cast) ? kWide : 1);
    require(packs < Index{1} << 31, "a matrix is too large to cast");
    parameters.casts[index] = cast;
    blocks += parameters.blocks[index++] = ceil_div(packs, kThreads * kPacksEach);
  }
  launch(casts, blocks, kThreads, 0, parameters, context);
}

}  // namespace ff::cuda
