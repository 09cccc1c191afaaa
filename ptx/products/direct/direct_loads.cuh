// How a thread of direct.cu walks along K, in the weights and in x.
#pragma once

#include "core/params.cuh"
#include "products/direct/direct_dot.cuh"
#include "wrappers/memory.cuh"

// A thread's place in packed codes and their scales.
template <int BLOCKS>
struct PackedCursor {
  const u8 *codes, *scales;
  u32 scale_advance;

  DEVICE PackedCursor(const Matrix& matrix, const u8* row_codes, const u8* row_scales, u32 block)
      : codes(row_codes + block * BLOCK_BYTES),
        scales(row_scales + matrix.scale_column(block)),
        scale_advance(matrix.scale_column(blockDim.x * BLOCKS)) {}

  DEVICE void advance() {
    codes += blockDim.x * BLOCKS * BLOCK_BYTES;
    scales += scale_advance;
  }
};

// ROWS consecutive rows, which with blocked scales must be within one aligned group of 32.
// Those after `last` repeat it, so no load needs a test for its row.
template <int BLOCKS, int ROWS>
struct RowsCursor : PackedCursor<BLOCKS> {
  using Offset = std::conditional_t<BLOCKS == 1, i64, u32>;

  Offset code_offsets[ROWS], scale_offsets[ROWS];

  DEVICE RowsCursor(const Matrix& matrix, Batch batch, u32 row, u32 last, u32 block)
      : PackedCursor<BLOCKS>(matrix, matrix.codes.at(batch, row), matrix.scales.at(batch) + matrix.scale_row(row),
                             block) {
#pragma unroll
    for (u32 i = 0; i < ROWS; i++) {
      code_offsets[i] = min(i, last) * Offset(matrix.codes.step);
      scale_offsets[i] = min(i, last) * Offset(matrix.scales.step);
    }
  }

  DEVICE void read(Blocks<BLOCKS>* rows) const {
    const u64 policy = createpolicy_evict_first();
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      if constexpr (BLOCKS == 1) {
        load_unaligned_block(rows[i].codes, this->codes + code_offsets[i]);
      } else {
        ld_global_streaming(rows[i].codes, this->codes + code_offsets[i], policy);
      }
      rows[i].scales = ld_global<BLOCKS>(this->scales + scale_offsets[i], policy);
    }
  }
};

template <int BLOCKS, class Element>
struct VectorCursor {
  using Raw = DenseOctet<Element>[2 * BLOCKS];
  using Dot = TensorCoreDot<BLOCKS, Element>;

  i64 step;
  const u8* values;

  DEVICE VectorCursor(const Gemv& p, Batch batch, u32 block)
      : step(BLOCKS == 1 ? p.x.codes.step : sizeof(Element)),
        values(p.x.codes.at(batch) + block * BLOCK_COLUMNS * step) {}

  DEVICE void advance() { values += blockDim.x * BLOCKS * BLOCK_COLUMNS * step; }

  DEVICE void read(Raw& raw) const {
    if constexpr (BLOCKS == 1) {
      Element block[BLOCK_COLUMNS];
#pragma unroll
      for (int i = 0; i < BLOCK_COLUMNS; i++) block[i] = load<Element>(values + i * step);
      memcpy(raw, block, sizeof block);
    } else {
      load_aligned(raw, values);
    }
  }
};

template <int BLOCKS>
struct VectorCursor<BLOCKS, Nvfp4> : PackedCursor<BLOCKS> {
  using Raw = Blocks<BLOCKS>;
  using Dot = std::conditional_t<NATIVE_FP4, TensorCoreDot<BLOCKS, Nvfp4>, IntegerDot<BLOCKS>>;

  DEVICE VectorCursor(const Gemv& p, Batch batch, u32 block)
      : PackedCursor<BLOCKS>(p.x, p.x.codes.at(batch), p.x_scales(batch), block) {}

  DEVICE void read(Raw& raw) const {
    if constexpr (BLOCKS == 1) {
      load_unaligned_block(raw.codes, this->codes);
      raw.scales = *this->scales;
    } else {
      load_aligned(raw.codes, this->codes);
      raw.scales = BLOCKS == 2 ? load<u16>(this->scales) : load<u32>(this->scales);
    }
  }
};
