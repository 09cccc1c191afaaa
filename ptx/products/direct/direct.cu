// One vector a pass, with weights loaded straight into registers, on a flat grid of small thread blocks.
// It takes any K and any alignment.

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

template <class Element, Form FORM>
DEVICE void run(const Gemv& p) {
  const Task<FORM == WEIGHTED> task(p);
  if (task.expert >= 0) sum_tiles<FORM == GENERAL, Element>(task);
  task.finish();
}

}  // namespace

// Named by the type of x and the form. nvfp4/_plan/kernels/direct.py has the same registers.
#define KERNEL(name, Element, form, registers)                                             \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p) { \
    form == GENERAL ? run<Element, form>(p) : run<Element, form>(specialize<form>(p));     \
  }
#define KERNELS(type, Element, registers, general_registers)           \
  KERNEL(direct_##type##_general, Element, GENERAL, general_registers) \
  KERNEL(direct_##type##_plain, Element, PLAIN, registers)             \
  KERNEL(direct_##type##_gated, Element, GATED, registers)             \
  KERNEL(direct_##type##_weighted, Element, WEIGHTED, registers + 8)

KERNELS(nvfp4, Nvfp4, 64, 80)
KERNELS(float16, half, 64, 80)
KERNELS(bfloat16, nv_bfloat16, 64, 80)
KERNELS(float32, float, 88, 96)

#if __CUDA_ARCH__ < 1000
extern "C" __global__ __maxnreg__(64) void direct_integers(const __grid_constant__ Gemv p) {
  const Gemv plain = specialize<PLAIN>(p);
  const Task<false> task(plain);
  if (task.expert >= 0) sum_integers(task);
  task.finish();
}
#endif
