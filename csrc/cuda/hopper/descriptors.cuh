// How TMA is told of a matrix, and wgmma of a tile.
#pragma once

#include "cuda/hopper/hardware.cuh"
#include "cuda/tile.cuh"

namespace ff::cuda::hopper {

// For boxes of `rows` by 64 half-precision elements, which arrive in the order of a Tile's panel,
// with zeros beyond the matrix's edges.
CUtensorMap map_of(const Matrix& matrix, int rows);
CUtensorMap map_of(const MatrixGrid& grid, int rows);

// Whether those can describe it.
bool suits_tma(const Matrix& matrix);
bool suits_tma(const MatrixGrid& grid);

// For the block of a tile whose corner is (top, left).
template <class Tile>
FF_DEVICE std::uint64_t describe(const Tile& tile, unsigned top, unsigned left) {
  constexpr std::uint64_t kSwizzle = Tile::kPanelRowBytes == 128 ? 1 : 2,
                          kEightRows = 8 * Tile::kPanelRowBytes / 16,
                          kPanel = Tile::kPanelBytes / 16;
  const std::uint32_t start = shared_address(&tile) / 16 % (1 << 14) +
                              (top * Tile::kPanelRowBytes + Tile::offset(0, left)) / 16;
  return (kSwizzle << 62 | kEightRows << 32) | static_cast<std::uint32_t>(start + (kPanel << 16));
}

}  // namespace ff::cuda::hopper
