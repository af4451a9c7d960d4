// The descriptor's fields, the swizzles and the registers' layouts are CuTe's.
#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

#include <array>
#include <deque>
#include <stdexcept>

#include "hopper.h"

namespace emulator {
namespace {

constexpr int kWidest = 192;

struct Queued {
  GroupProduct product;
  int commit;
};
struct Queue {
  std::deque<Queued> products;
  int commits = 0, pending = 0;
};
Queue queues[1024];

float widened(std::uint16_t bits, bool is_half) {
  static const auto halves = [] {
    std::array<float, 1 << 16> values;
    for (int i = 0; i < 1 << 16; ++i) values[i] = cutlass::half_t::bitcast(i);
    return values;
  }();
  return is_half ? halves[bits] : float{cutlass::bfloat16_t::bitcast(bits)};
}

// Fills to[k][i] with term k of the operand's row `first + i`.
void read_operand(cute::GmmaDescriptor from, bool is_by_depth, bool is_half, int first, int rows,
                  float (*to)[kWidest]) {
  const auto fields = from.bitfield;
  if (fields.base_offset_ != 0 || (fields.layout_type_ != 1 && fields.layout_type_ != 2))
    throw std::runtime_error("only the swizzles of 128 and 64 bytes are emulated");
  const int line = fields.layout_type_ == 1 ? 128 : 64, stride = 16 * fields.stride_byte_offset_,
            leading = 16 * fields.leading_byte_offset_;
  for (int k = 0; k < 16; ++k) {
    for (int i = 0; i < rows; ++i) {
      const int row = first + i;
      const int address =
          16 * fields.start_address_ +
          (is_by_depth ? k / 8 * stride + k % 8 * line + 2 * row / line * leading + 2 * row % line
                       : row / 8 * stride + row % 8 * line + 2 * k);
      const int swizzled = line == 128 ? cute::Swizzle<3, 4, 3>::apply(address)
                                       : cute::Swizzle<2, 4, 3>::apply(address);
      to[k][i] = widened(*reinterpret_cast<std::uint16_t*>(shared_at(swizzled, 2)), is_half);
    }
  }
}

// The warp's 16 rows of the oldest product. Its lanes have the 32 queues from `own` on.
void multiply_oldest(Queue* own, int first_thread) {
  const GroupProduct product = own->products.front().product;
  const int top = first_thread / 32 * 16;
  float a[16][kWidest], b[16][kWidest], c[16][kWidest] = {};
  if (product.a) read_operand(product.a, product.is_by_depth[0], product.is_half, top, 16, a);
  for (int lane = 0; lane < 32 && !product.a; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const int place = cute::GMMA::ALayout_64x16{}(first_thread + lane, i);
      const std::uint32_t pair = own[lane].products.front().product.registers[i / 2];
      a[place / 64][place % 64 - top] = widened(pair >> i % 2 * 16, product.is_half);
    }
  }
  read_operand(product.b, product.is_by_depth[1], product.is_half, 0, product.width, b);
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < product.width; ++n) c[m][n] += a[k][m] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* sums = own[lane].products.front().product.sums;
    for (int i = 0; i < product.width / 2; ++i) {
      const int place = cute::GMMA::CLayout_64xN<kWidest>{}(first_thread + lane, i);
      sums[i] = (product.adds ? sums[i] : 0) + c[place % 64 - top][place / 64];
    }
    own[lane].products.pop_front();
  }
}

void finish_warps_products(Lane*) {
  Queue* own = queues + own_thread() / 32 * 32;
  while (!own->products.empty() && own->products.front().commit < own->commits - own->pending)
    multiply_oldest(own, thread_index.x % 128 / 32 * 32);
}

}  // namespace

void start_product(const GroupProduct& product) {
  Queue& queue = queues[own_thread()];
  queue.products.push_back({product, queue.commits});
}

void commit_products() { ++queues[own_thread()].commits; }

void finish_products(int pending_commits) {
  queues[own_thread()].pending = pending_commits;
  join_warp(finish_warps_products);
  // A warp whose group has left it alone would hang.
  join_numbered(kNumberedBarriers - 1 - thread_index.x / 128, 128, false);
}

void reset_products(bool has_failed) {
  bool is_under_way = false;
  for (Queue& queue : queues) {
    is_under_way |= !queue.products.empty();
    queue.products.clear();
    queue.commits = 0;
  }
  if (is_under_way && !has_failed)
    throw std::runtime_error("a thread ended with products under way");
}

}  // namespace emulator
