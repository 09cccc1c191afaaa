// Quantizes dense values to weights, and dequantizes them again. The arithmetic follows nvfp4/_cpu/convert.py operation
// by operation, so that both give the same bytes. Only the search for scales sums in another order.

#include <cuda_fp8.h>

#include <type_traits>

#include "core/decode.cuh"
#include "core/params.cuh"
#include "wrappers/memory.cuh"

namespace {

constexpr float LARGEST_CODE = 6, LARGEST_SCALE = 448, SMALLEST_SCALE = 0x1p-9f;
constexpr u8 NAN_SCALE = 0x7F;

struct Block {
  const Convert& p;
  BatchIndex batch;
  int row, index;

  DEVICE u8* codes() const { return p.packed.codes.at(batch, row) + i64{index} * BLOCK_BYTES; }
  DEVICE u8* scale() const {
    return p.packed.scales.at(batch) + p.packed.scale_row(row) + p.packed.scale_column(index);
  }
  DEVICE u8* dense(int column) const {
    return p.dense.at(batch, row) + (index * BLOCK_COLUMNS + column) * p.dense_column_step;
  }
  DEVICE float global_scale() const { return p.scale.at(batch, row); }

  // Returns the largest magnitude, which is NaN or infinite if any value is.
  DEVICE float read_dense(float (&values)[BLOCK_COLUMNS]) const {
    int largest = 0;
#pragma unroll
    for (int i = 0; i < BLOCK_COLUMNS; i++) {
      values[i] = load_float(dense(i), p.dense_type);
      largest = max(largest, bit_cast<int>(values[i]) & 0x7FFFFFFF);
    }
    return bit_cast<float>(largest);
  }
};

// Visits each block of 16 values with one thread. Grid x covers blocks and y covers rows, with thread blocks as wide as
// suits K. Grid z covers matrices.
template <class Visit>
DEVICE void for_each_block(const Convert& p, Visit visit) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.blocks) return;
  for (u32 matrix = blockIdx.z; matrix < p.batches.outer * p.batches.inner; matrix += gridDim.z) {
    const BatchIndex batch = {matrix / p.batches.inner, matrix % p.batches.inner};
    for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < p.rows; row += gridDim.y * blockDim.y) {
      visit(Block{p, batch, row, index});
    }
  }
}

#if __CUDA_ARCH__ >= 1000
DEVICE u32 encode_pair(float low, float high) { return cvt_e2m1x2_f32(low, high); }
#else
// Rounds to the nearest FP4 code. A tie goes to the even code.
DEVICE u32 encode(float value) {
  const float size = fabsf(value);
  const u32 magnitude =
      (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) + (size >= 3.5f) + (size > 5);
  return magnitude | (value < 0) << 3;
}
DEVICE u32 encode_pair(float low, float high) { return encode(low) | encode(high) << 4; }
#endif

DEVICE float scale_value(u8 byte) { return __low2float(unpack_e4m3(byte)) * UNPACKED_UNIT; }

// Writes `octet * unit * step`, rounding only the last product.
DEVICE void write_octet(const Convert& p, u8* start, const Octet<half2>& octet, float unit, float step) {
  float values[2][4];
#pragma unroll
  for (int pair = 0; pair < 4; pair++) {
    const int low = low_column(pair), high = high_column(pair);
    values[low / 4][low % 4] = __low2float(octet.pairs[pair]) * unit * step;
    values[high / 4][high % 4] = __high2float(octet.pairs[pair]) * unit * step;
  }
  const int size = p.dense_type == Type::float32 ? 4 : 2;
  if (p.dense_column_step != size || reinterpret_cast<u64>(start) % 16) {
#pragma unroll
    for (int i = 0; i < 8; i++) store_float(start + i * p.dense_column_step, p.dense_type, values[i / 4][i % 4]);
  } else if (size == 4) {
    store_floats(start, Type::float32, values[0]), store_floats(start + 16, Type::float32, values[1]);
  } else {
    const uint2 low = round_to_16_bits(values[0], p.dense_type), high = round_to_16_bits(values[1], p.dense_type);
    store(start, uint4{low.x, low.y, high.x, high.y});
  }
}

// Raises each matrix's global scale, which starts at the smallest allowed, to fit its finite values.
// Positive floats order like their bits, so an integer maximum will do, and its order cannot matter.
DEVICE void raise_global_scale(const Convert& p, float largest_scale) {
  for_each_block(p, [&](const Block& block) {
    float values[BLOCK_COLUMNS];
    const float needed = block.read_dense(values) / (LARGEST_CODE * largest_scale);
    int* found = reinterpret_cast<int*>(p.scale.rows.at(block.batch));
    if (isfinite(needed) && bit_cast<int>(needed) > __ldcg(found)) atomicMax(found, bit_cast<int>(needed));
  });
}

enum class Cost { none, squares, moments };

// Returns the cost of a block's rounding errors under one scale, with the errors in units of the global scale. It
// divides as quantize_blocks does, so that ties round the same way.
template <Cost COST>
DEVICE float cost_of(const float (&values)[BLOCK_COLUMNS], float scale, float global, const float4* moments) {
  const float step = scale * global;
  float errors[BLOCK_COLUMNS], cost = 0;
#pragma unroll
  for (int i = 0; i < BLOCK_COLUMNS; i++) {
    const float size = fabsf(values[i]) / step, clamped = fminf(size, LARGEST_CODE);
    // Adding 2^22 times a number's own power of two rounds it to one bit of mantissa, and below 1 to halves.
    const float rounder = bit_cast<float>(max(bit_cast<int>(clamped) & 0x7F800000, 0x3F800000) + (22 << 23));
    errors[i] = (size - (clamped + rounder - rounder)) * copysignf(1, values[i]);
  }
#pragma unroll
  for (int i = 0; i < BLOCK_COLUMNS; i++) {
    float weighted = COST == Cost::moments ? 0 : errors[i];
#pragma unroll
    for (int j = 0; j < BLOCK_COLUMNS && COST == Cost::moments; j += 4) {
      const auto [a, b, c, d] = moments[(BLOCK_COLUMNS * i + j) / 4];
      weighted += a * errors[j] + b * errors[j + 1] + c * errors[j + 2] + d * errors[j + 3];
    }
    cost += errors[i] * weighted;
  }
  return cost * scale * scale;
}

// Returns the scale with the least cost among the usual one, the two below it and the seven above it. A tie goes to the
// one tried first.
template <Cost COST>
DEVICE u8 best_scale(const Block& block, const float (&values)[BLOCK_COLUMNS], int usual) {
  float least = INFINITY;
  int best = usual;
#pragma unroll 1
  for (int n = 0; n < 10; n++) {
    const int candidate = min(max(usual + (n < 3 ? -n : n - 2), 1), NAN_SCALE - 1);
    // With moments, threadIdx.x is 0. It keeps the compiler from holding all of the moments in registers.
    const float4* moments = block.p.moments + (block.index + fresh_thread_x()) * (BLOCK_COLUMNS * BLOCK_COLUMNS / 4);
    if (const float cost = cost_of<COST>(values, scale_value(candidate), block.global_scale(), moments); cost < least)
      least = cost, best = candidate;
  }
  return best;
}

// The codes must be aligned to 8 bytes.
template <Cost COST>
DEVICE void quantize_blocks(const Convert& p) {
  for_each_block(p, [&](const Block& block) {
    float values[BLOCK_COLUMNS];
    const float largest = block.read_dense(values), global = block.global_scale();
    const float ideal = largest / (LARGEST_CODE * global);
    const float clamped = ideal == 0 ? 1 : fminf(fmaxf(ideal, SMALLEST_SCALE), LARGEST_SCALE);
    const bool valid = isfinite(largest) && isfinite(global) && global > 0;
    u8 scale = valid ? __nv_cvt_float_to_fp8(clamped, __NV_SATFINITE, __NV_E4M3) : NAN_SCALE;
    if (COST != Cost::none && valid) scale = best_scale<COST>(block, values, scale);
    const float step = scale_value(scale) * global;
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < BLOCK_BYTES; i++) {
      // Adding zero turns minus zero into the plus zero that the recipe gives it.
      codes |= u64{encode_pair(values[2 * i] / step + 0.f, values[2 * i + 1] / step + 0.f)} << 8 * i;
    }
    store(block.codes(), codes);
    *block.scale() = scale;
  });
}

}  // namespace

#define KERNEL(name, body)                                             \
  extern "C" __global__ void name(const __grid_constant__ Convert p) { \
    griddepcontrol_wait();                                             \
    body;                                                              \
  }

KERNEL(find_global_scale, raise_global_scale(p, LARGEST_SCALE))
KERNEL(find_searched_scale, raise_global_scale(p, LARGEST_SCALE / 2))
KERNEL(quantize, quantize_blocks<Cost::none>(p))
KERNEL(quantize_by_search, quantize_blocks<Cost::squares>(p))
KERNEL(quantize_by_moments, quantize_blocks<Cost::moments>(p))

// A thread has an octet, so that a warp's stores are adjacent, and several rows, so that their loads are in flight
// together. Grid x covers octets and y covers rows; z covers matrices.
template <class Format>
DEVICE void dequantize(const Convert& p) {
  using Codes = std::conditional_t<Format::HAS_SCALES, u32, u64>;
  constexpr int ROWS = 4;  // nvfp4/_runtime/convert.py has the same number.
  const u32 octet = blockIdx.x * blockDim.x + threadIdx.x;
  if (octet >= 2 * p.blocks) return;
  for (u32 matrix = blockIdx.z; matrix < p.batches.outer * p.batches.inner; matrix += gridDim.z) {
    const BatchIndex batch = {matrix / p.batches.inner, matrix % p.batches.inner};
    const u8* scales = p.packed.scales.at(batch) + p.packed.scale_column(octet / 2);
    for (u32 first = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS; first < p.rows;
         first += gridDim.y * blockDim.y * ROWS) {
      Codes codes[ROWS];
      u8 scale[ROWS];
      float global_scale[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const u32 row = min(first + i, p.rows - 1);
        codes[i] = load_unaligned<Codes>(p.packed.codes.at(batch, row) + octet * sizeof(Codes));
        if (Format::HAS_SCALES) scale[i] = scales[p.packed.scale_row(row)];
        global_scale[i] = p.scale.at(batch, row);
      }
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        u8* start = p.dense.at(batch, first + i) + 8 * octet * p.dense_column_step;
        if (first + i >= p.rows) continue;
        if constexpr (Format::HAS_SCALES) {
          write_octet(p, start, Decoder<half2>::codes(codes[i]), Decoder<half2>::CODE_UNIT,
                      scale_value(scale[i]) * global_scale[i]);
        } else {
          write_octet(p, start, decode_fp8(codes[i], codes[i] >> 32), UNPACKED_UNIT, global_scale[i]);
        }
      }
    }
  }
}

KERNEL(dequantize_nvfp4, dequantize<Nvfp4>(p))
KERNEL(dequantize_fp8, dequantize<Fp8>(p))
