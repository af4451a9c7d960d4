// Runs CUDA kernels on the host, with a fiber for each thread of a block.
//
// It is as unkind as a GPU may be. A warp runs until it reaches a barrier before the next one
// starts, in either order. Shared memory starts as NaN. An asynchronous copy spoils its target when
// it is issued, and lands only at its wait.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>

namespace emulator {

extern uint3 thread_index, block_index;
extern dim3 block_size, grid_size;
extern char* shared;
extern bool is_hopper;
// Where a block's shared memory starts, as instructions address it.
inline constexpr std::uint32_t kSharedStart = 1024;

// Where in a kernel's source a call stands.
struct Site {
  const char* file;
  int line;

  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

// What a lane gives to an instruction of the whole warp, and what it gets back.
struct Lane {
  std::uint32_t given[10], result[4];
};
using WarpInstruction = void (*)(Lane* lanes);

void shuffle(Lane* lanes);        // given: a value, and the lane to read
void load_matrices(Lane* lanes);  // given: a row
void load_matrices_transposed(Lane* lanes);
void store_matrices(Lane* lanes);  // given: four registers
void multiply_half(Lane* lanes);   // given: a, b and the sums
void multiply_bfloat16(Lane* lanes);

void* driver_function(const char* name);
cudaError_t launch(const void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& body);

// The rest is for a running kernel.
Lane& own_lane();
void join_warp(WarpInstruction instruction);
bool join_block(Site site, bool vote);
// Lets other warps run until `condition` holds. If none can make it hold, the launch fails.
void wait_until(const std::function<bool()>& condition);
// The running thread's number in its block.
int own_thread();
// What starts at an address in shared memory. Throws unless all `bytes` are the block's.
char* shared_at(std::uint32_t address, int bytes);
void queue_copy(void* to, const uint4& bytes);
void commit_copies();
void land_copies(int pending_groups);
// Whether a test has taken out the barrier or wait that stands there.
bool is_removed(Site site);
// Ends the launch with an exception.
void fail(const char* problem);

}  // namespace emulator
