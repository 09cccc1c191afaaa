// Copies between two strided arrays of the same shape.

#include "core/params.cuh"
#include "wrappers/memory.cuh"

extern "C" __global__ void strided_copy(const __grid_constant__ Copy p) {
  griddepcontrol_wait();
  const i64 threads = i64{gridDim.x} * blockDim.x;
  for (i64 piece = i64{blockIdx.x} * blockDim.x + threadIdx.x; piece < p.count; piece += threads) {
    u8* target = p.target;
    const u8* source = p.source;
    i64 rest = piece;
    for (int axis = 0; axis < p.axes; axis++) {
      const i64 index = rest % p.shape[axis];
      rest /= p.shape[axis];
      target += index * p.target_strides[axis];
      source += index * p.source_strides[axis];
    }
    if (p.piece_bytes == 16) {
      store(target, load<uint4>(source));
    } else if (p.piece_bytes == 4) {
      store(target, load<u32>(source));
    } else {
      *target = *source;
    }
  }
}
