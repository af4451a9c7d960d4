// The bindings are compiled twice: into the CPU library, and with FF_CUDA into the CUDA one. What
// differs is `Backend`, which a binding makes from its first tensor before it reads the others.
#pragma once

#ifdef FF_CUDA
#include "bindings/cuda_backend.h"
#else
#include "bindings/cpu_backend.h"
#endif

#define FF_IMPLEMENTATIONS(m) FF_IMPLEMENTATIONS_FOR(FF_DISPATCH_KEY, m)
#define FF_IMPLEMENTATIONS_FOR(key, m) STABLE_TORCH_LIBRARY_IMPL(fusedformer, key, m)
