// The direct kernel multiplies one vector in each pass over the weights, which it loads straight into registers. It has
// a flat grid of small thread blocks, and takes any K and any alignment.

#include "products/direct/direct_integers.cuh"
#include "products/direct/direct_tiles.cuh"

namespace {

// A thread does so little that every instruction around its loop counts. So all forms but the GENERAL one take only
// aligned operands, row-major scales, K a multiple of 64, and row strides in [0, 2^28).
enum Form { GENERAL, PLAIN, GATED, WEIGHTED };

template <Form FORM>
DEVICE Gemv specialize(Gemv p) {
  p.gated = FORM == GATED;
  p.x.tile_step = 0, p.x_row = {};
  for (Matrix& w : p.w) w.tile_step = 0, w.codes.step = u32(w.codes.step), w.scales.step = u32(w.scales.step);
  return p;
}

template <class Format, class Element, Form FORM>
DEVICE void run(const Gemv& p) {
  const Task<FORM == WEIGHTED> task(p);
  if (task.expert >= 0) sum_tiles<FORM == GENERAL, Format, Element>(task);
  task.finish();
}

}  // namespace

// Each kernel is named by the format, the type of x and the form. nvfp4/_plan/kernels/direct.py has the same counts of
// registers.
#define KERNEL(name, Format, Element, form, registers)                                                 \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) {             \
    form == GENERAL ? run<Format, Element, form>(p) : run<Format, Element, form>(specialize<form>(p)); \
  }
#define KERNELS(name, Format, Element, registers, general_registers)           \
  KERNEL(direct_##name##_general, Format, Element, GENERAL, general_registers) \
  KERNEL(direct_##name##_plain, Format, Element, PLAIN, registers)             \
  KERNEL(direct_##name##_gated, Format, Element, GATED, registers)             \
  KERNEL(direct_##name##_weighted, Format, Element, WEIGHTED, registers + 8)

// Before Hopper, some kernels need this many more registers to avoid spills.
constexpr int BEFORE_HOPPER = __CUDA_ARCH__ < 900 ? 8 : 0;

KERNELS(nvfp4_nvfp4, Nvfp4, Nvfp4, 64 + BEFORE_HOPPER, 80)
KERNELS(nvfp4_float16, Nvfp4, half, 64, 80)
KERNELS(nvfp4_bfloat16, Nvfp4, nv_bfloat16, 64, 80)
KERNELS(nvfp4_float32, Nvfp4, float, 88, 96)
KERNELS(fp8_float16, Fp8, half, 80 + BEFORE_HOPPER, 112)
KERNELS(fp8_bfloat16, Fp8, nv_bfloat16, 80 + BEFORE_HOPPER, 112)
KERNELS(fp8_float32, Fp8, float, 120, 128)

#if __CUDA_ARCH__ < 1000
extern "C" __global__ __maxnreg__(64) void direct_integers(const __grid_constant__ Gemv p) {
  const Gemv plain = specialize<PLAIN>(p);
  const Task<false> task(plain);
  if (task.expert >= 0) sum_integers(task);
  task.finish();
}
#endif
