// Products with int8 weights. The threads first quantise the rows of x between them. Then each
// streams its slabs of weights past a block of those rows, and finishes the sums while they are in
// L1.
#include "cpu/int8_linear.h"

#include <initializer_list>

#include "cpu/activation.h"
#include "cpu/entry_points.h"
#include "cpu/int8_dot.h"
#include "cpu/int8_rows.h"
#include "cpu/linear.h"
#include "cpu/rectangles.h"

namespace ff::cpu::FF_ISA {
namespace {

constexpr Index kLine = Int8Weight::kLine, kPanel = Int8Weight::kPanelOutputs;
constexpr Index kSlab = 4 * kPanel, kStrip = 12;

// Quantised rows of x. After a row's words comes room for what it sets aside.
struct Rows {
  char* data;
  Index stride;
  RowSummary* summaries;

  Rows from(Index row) const { return {data + row * stride, stride, summaries + row}; }
  Aside* asides(Index depth) const { return reinterpret_cast<Aside*>(data + depth); }
};

// Calls body(quantizer, row).
template <class Body>
void for_each_row(const Matrix& x, const float* shifts, const float* factors, Body body) {
  const Index workers = workers_for(x.rows * (100 + 12. * x.cols / kLanes), x.rows);
  parallel(workers, [&](Index worker) {
    const RowQuantizer quantizer(x.cols, shifts, factors);
    const Range mine = share(x.rows, worker, workers);
    for (Index row = mine.begin; row < mine.end; ++row) body(quantizer, row);
  });
}

// Vector `v` of a line, in panels that lie side by side.
FF_INLINE const char* vector_in(const char* panels, Index panel_bytes, Index line, int v) {
  constexpr int kPerPanel = kPanel / kLanes;
  return panels + v / kPerPanel * panel_bytes + line * kLine + v % kPerPanel * sizeof(Vec);
}

// From the integer sums of vector `v` of the outputs, less what the offsets have added to them.
template <class Dot>
FF_INLINE Vec rescale(Bits sums, const RowSummary& x, const char* panels, Index panel_bytes,
                      int v) {
  const auto line = [&](Index number)
                        FF_LAMBDA { return vector_in(panels, panel_bytes, number, v); };
  sums -= load<Bits>(line(Int8Weight::kSums)) * Dot::kInputOffset + 128 * x.sum;
  const Vec exact = __builtin_convertvector(bit_cast<IntVec>(sums), Vec);
  return rounded(exact * load(line(Int8Weight::kScales)) * x.scale) +
         load(line(Int8Weight::kOffsets));
}

// Adds what one row has set aside to its integer sums in `out`, and rescales them.
template <class Dot, int Vectors>
void add_asides(Rows x, const Int8Weight& weight, Index first_output, float* out) {
  const char* panels = weight.panel_of(first_output);
  const Index panel_bytes = weight.panel_bytes();
  const RowSummary summary = *x.summaries;
  const Aside* aside = x.asides(weight.depth());
  Bits sums[Vectors];
  FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[v] = load<Bits>(out + v * kLanes);
  for (const Aside* end = aside + summary.asides; aside < end; ++aside) {
    const char* step = panels + aside->step * kLine;
    FF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Bits weights = load<Bits>(vector_in(step, panel_bytes, Int8Weight::kValues, v));
      sums[v] = Dot::add(sums[v], {Bits{} + aside->word}, weights);
    }
  }
  FF_UNROLL
  for (int v = 0; v < Vectors; ++v)
    store(out + v * kLanes, rescale<Dot>(sums[v], summary, panels, panel_bytes, v));
}

// The next slab of weights. Each step of a tile requests the next `pace` bytes of it, so the tiles
// of a block of rows fetch it between them, evenly.
struct Ahead {
  Index address, pace;
};

template <class Dot, int Height, int Vectors>
__attribute__((noinline)) void tile(Rows x, const char* panels, Index panel_bytes, Index steps,
                                    Ahead ahead, Block out) {
  Bits sums[Height][Vectors] = {};
  const char *inputs = x.data, *weights = panels + Int8Weight::kValues * kLine;
  const char* const end = weights + steps * kLine;
  do {
    Bits operands[Vectors];
    FF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      operands[v] = load<Bits>(vector_in(weights, panel_bytes, 0, v));
      if (v * kLanes % kPanel == 0) request(nullptr, ahead.address + v * sizeof(Vec));
    }
    FF_UNROLL
    for (int r = 0; r < Height; ++r) {
      Bits words[Dot::kWords];
      FF_UNROLL
      for (int w = 0; w < Dot::kWords; ++w)
        words[w] = Bits{} + load<std::uint32_t>(inputs + r * x.stride + 4 * w);
      FF_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Dot::add(sums[r][v], words, operands[v]);
    }
    inputs += 4 * Dot::kWords;
    weights += kLine;
    ahead.address += ahead.pace;
  } while (weights < end);
  FF_UNROLL
  for (int r = 0; r < Height; ++r) {
    const RowSummary summary = x.summaries[r];
    FF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(out[r] + v * kLanes, Dot::kSetsAside
                                     ? bit_cast<Vec>(sums[r][v])
                                     : rescale<Dot>(sums[r][v], summary, panels, panel_bytes, v));
    }
  }
}

// `cols` outputs from the start of a panel, for a strip of rows.
template <class Dot>
void multiply_strip(Rows x, Index rows, const Int8Weight& weight, Index first_output, Index cols,
                    Ahead& ahead, Block out) {
  const Index vectors = ceil_div(cols, kLanes), steps = weight.depth() / 4;
  for (Index row = 0; row < rows; row += Dot::kTileRows) {
    with_constant<Dot::kTileRows>(rows - row, [&]<int Height>() {
      for (Index first = 0; first < vectors; first += Dot::kTileVectors) {
        const Index col = first * kLanes;
        with_constant<Dot::kTileVectors>(vectors - first, [&]<int Vectors>() {
          tile<Dot, Height, Vectors>(x.from(row),
                                     weight.panel_of(first_output + col) + col % kPanel * 4,
                                     weight.panel_bytes(), steps, ahead, out.from(row, col));
          ahead.address += steps * ahead.pace;
        });
      }
    });
  }
  if constexpr (Dot::kSetsAside) {
    with_constant<kSlab / kPanel>(ceil_div(cols, kPanel), [&]<int Panels>() {
      for (Index row = 0; row < rows; ++row)
        add_asides<Dot, Panels * kPanel / kLanes>(x.from(row), weight, first_output, out[row]);
    });
  }
}

template <class Dot>
void multiply_block(Rows x, Range rows, const Projection& projection, Range cols, Block results,
                    Block spare) {
  const Int8Weight weight(projection.weight.data);
  const Index begin = projection.first_output + cols.begin, end = begin + cols.size();
  for (Index first = begin / kPanel * kPanel; first < end; first += kSlab) {
    const Index skipped = max(0, begin - first), width = min(kSlab, end - first);
    const Index panels = ceil_div(width, kPanel);
    const Index tiles =
        ceil_div(rows.size(), Dot::kTileRows) * ceil_div(width, Dot::kTileVectors * kLanes);
    Ahead ahead{reinterpret_cast<Index>(weight.panel_of(first + panels * kPanel)),
                ceil_div(panels * kLine, tiles)};
    for (Index row = rows.begin; row < rows.end; row += kStrip) {
      const Index height = min(kStrip, rows.end - row);
      multiply_strip<Dot>(x.from(row), height, weight, first, width, ahead, results);
      finish(projection.epilogue, results.from(0, skipped), row,
             first + skipped - projection.first_output, height, width - skipped, spare);
    }
  }
}

template <class Dot>
void multiply(const Linear& args) {
  static_assert(kStrip % Dot::kTileRows == 0);
  const Int8Weight weight(args.projections[0].weight.data);
  // Rows a multiple of 1 KB apart would share a few cache sets.
  const Index used = weight.depth() * Dot::kWords;
  const Index stride = used + (Dot::kSetsAside ? weight.depth() / 4 * sizeof(Aside) : 0) + kLine;
  const Scratch bytes(args.x.rows * stride / 4), summaries(args.x.rows * sizeof(RowSummary) / 4);
  const Rows x{reinterpret_cast<char*>(bytes.data()), stride,
               reinterpret_cast<RowSummary*>(summaries.data())};
  for_each_row(
      args.x, weight.shifts(), weight.factors(), [&](const RowQuantizer& quantizer, Index row) {
        const Rows to = x.from(row);
        *to.summaries = quantizer.quantize<Dot>(args.x.row_range(row, 1), to.data, to.asides(used));
      });

  const Index weights = total_outputs(args) * weight.depth();
  const Rectangles rectangles(args, product_cycles(args.x.rows, weights) / 2);
  const Index block_rows =
      even_block(rectangles.tallest(), max(8 * kStrip, l2_cache_bytes() / 2 / used), kStrip);
  rectangles.run(true, [&](Index worker) {
    const Buffer buffer(2 * kStrip, kSlab + kLanes);
    rectangles.for_each_claim(args, worker, block_rows, kSlab, 1,
                              [&](Range rows, const Projection& projection, Range cols) {
                                multiply_block<Dot>(x, rows, projection, cols, buffer,
                                                    buffer.from(kStrip));
                              });
  });
}

}  // namespace

bool quantize_x_alike(const Matrix& a, const Matrix& b) {
  const Int8Weight one(a.data), other(b.data);
  return __builtin_memcmp(one.shifts(), other.shifts(), 2 * one.depth() * sizeof(float)) == 0;
}

void int8_linear(const Linear& args) {
  // So many rows at a time keep the quantised copy small.
  const Index height = even_block(args.x.rows, 256 * max(2, thread_count()), kLanes);
  for (Index row = 0; row < args.x.rows; row += height) {
    const Index rows = min(height, args.x.rows - row);
    Projection parts[Linear::kMostProjections];
    for (int i = 0; i < args.count; ++i) {
      Epilogue& epilogue = (parts[i] = args.projections[i]).epilogue;
      for (Matrix* x : {&epilogue.out, &epilogue.gate, &epilogue.residual})
        *x = x->row_range(row, rows);
    }
    const Linear part{args.x.row_range(row, rows), parts, args.count};
    uses_int8_dot(kLanes) ? multiply<NativeDot>(part) : multiply<PlainDot>(part);
  }
}

void int8_quantize(const Int8Quantize& args) {
  const Index depth = Int8Weight::depth_for(args.x.cols);
  for_each_row(args.x, args.shifts, args.factors, [&](const RowQuantizer& quantizer, Index row) {
    char* values = args.values + row * depth;
    args.scales[row] =
        quantizer.quantize<SignedInputs>(args.x.row_range(row, 1), values, nullptr).scale;
  });
}

}  // namespace ff::cpu::FF_ISA
