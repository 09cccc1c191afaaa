// The loop of direct.cu on tensor cores. In each step a warp loads a tile, as tile.cuh lays it out. In a gated call,
// its row g+8 is up's row g.
#pragma once

#include "products/direct/direct_task.cuh"
#include "products/tile.cuh"
#include "wrappers/async_copy.cuh"

// A cursor that would pass K stays where it is, and that lane's sums are dropped. A GENERAL one can also read operands
// that are not aligned, and gives zeros after `columns`, since K may then end within a lane's blocks.
template <bool GENERAL, class Format>
struct RowCursor;

template <bool GENERAL>
struct RowCursor<GENERAL, Nvfp4> {
  const u8 *codes, *scales;
  u32 scale_advance;

  DEVICE RowCursor(const Matrix& w, BatchIndex batch, u32 row, u32 block)
      : codes(w.codes.at(batch, row) + block * BLOCK_BYTES),
        scales(w.scales.at(batch) + w.scale_row(row) + w.scale_column(block)),
        scale_advance(w.scale_column(blockDim.x / 32 * TILE_BLOCKS)) {}

  DEVICE void advance() { codes += blockDim.x / 32 * TILE_BLOCKS * BLOCK_BYTES, scales += scale_advance; }

  DEVICE Blocks<Nvfp4> read(const Gemv& p, int columns) const {
    Blocks<Nvfp4> blocks = {};
    if (!GENERAL || (p.wide_codes && columns >= LANE_BLOCKS * BLOCK_COLUMNS)) {
      ld_global_streaming(blocks.codes, codes);
      blocks.scales = ld_global_four_scales(scales);
    } else {
#pragma unroll
      for (int i = 0; i < LANE_BLOCKS; i++) {
        if (i * BLOCK_COLUMNS >= columns) continue;
        const uint2 words = load_unaligned<uint2>(codes + i * BLOCK_BYTES);
        blocks.codes[2 * i] = words.x, blocks.codes[2 * i + 1] = words.y;
        blocks.scales |= scales[i] << 8 * i;
      }
    }
    return blocks;
  }
};

// K may end between a lane's chunks, so every form gives zeros after `columns`.
template <bool GENERAL>
struct RowCursor<GENERAL, Fp8> {
  const u8* codes;

  DEVICE RowCursor(const Matrix& w, BatchIndex batch, u32 row, u32 block)
      : codes(w.codes.at(batch, row) + block * Fp8::BLOCK_BYTES) {}

  DEVICE void advance() { codes += blockDim.x / 32 * TILE_COLUMNS; }

  DEVICE Blocks<Fp8> read(const Gemv& p, int columns) const {
    Blocks<Fp8> blocks;
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const int first = Fp8::chunk(0, which) * CHUNK_COLUMNS;
      u32 words[8] = {};
      if ((!GENERAL || p.wide_codes) && first + CHUNK_COLUMNS <= columns) {
        ld_global_streaming(words, codes + first);
      } else if (GENERAL) {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          if (first + 4 * i >= columns) continue;
          const uint2 two = load_unaligned<uint2>(codes + first + 4 * i);
          words[i] = two.x, words[i + 1] = two.y;
        }
      }
      memcpy(blocks.codes + 8 * which, words, sizeof words);
    }
    return blocks;
  }
};

// Each lane reads one octet of x.
template <bool GENERAL, class Element>
struct VectorCursor {
  i64 step;
  const u8* values;

  DEVICE VectorCursor(const Gemv& p, BatchIndex batch, u32 column)
      : step(GENERAL ? p.x.codes.step : sizeof(Element)), values(p.x.codes.at(batch) + column * step) {}

  DEVICE void advance() { values += 8 * blockDim.x * step; }

  DEVICE RawOctet<Element> read(const Gemv& p, int columns) const {
    RawOctet<Element> raw = {};
    if (!GENERAL || (p.wide_x && columns > 0)) {
      load_aligned(raw, values);
    } else if (columns > 0) {
      using Bits = std::conditional_t<sizeof(Element) == 2, u16, u32>;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        raw.words[i * sizeof(Bits) / 4] |= u32{load<Bits>(values + i * step)} << i * sizeof(Bits) % 4 * 8;
      }
    }
    return raw;
  }
};

template <bool GENERAL>
struct VectorCursor<GENERAL, Nvfp4> {
  const u8 *codes, *scale;
  u32 scale_advance;

  DEVICE VectorCursor(const Gemv& p, BatchIndex batch, u32 column)
      : codes(p.x.codes.at(batch) + column / 2),
        scale(p.x_scales(batch) + p.x.scale_column(column / BLOCK_COLUMNS)),
        scale_advance(p.x.scale_column(blockDim.x / 32 * TILE_BLOCKS)) {}

  DEVICE void advance() { codes += 4 * blockDim.x, scale += scale_advance; }

  DEVICE RawOctet<Nvfp4> read(const Gemv&, int columns) const {
    u32 word = 0, scale_byte = 0;
    if (!GENERAL || columns > 0) word = GENERAL ? load_unaligned<u32>(codes) : load<u32>(codes), scale_byte = *scale;
    return {word, scale_byte};
  }
};

// Writes the sums of the warp's 16 rows to warp_sums(). Every warp must have some of K.
template <bool GENERAL, class Format, class Element, bool WEIGHTED>
DEVICE void sum_tiles(const Task<WEIGHTED>& task) {
  constexpr int TERMS = VectorPiece<Element, 1>::TERMS, TERM_BYTES = 2 * TILE_COLUMNS;
  const Gemv& p = task.p;
  const u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const bool gated = !WEIGHTED && p.gated;

  // Rows past the last repeat it, so no load needs a test for its row.
  const u32 first_row = task.group_first_row(), last_row = min(first_row + p.group_rows, p.rows) - 1;
  // `column` is where the warp's first tile starts, and `w_column` and `x_column` are this lane's offsets in a tile.
  // `columns` counts those that are left from the start of the present tile.
  const int column = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0) * TILE_COLUMNS;
  const int w_column = Format::chunk(t, 0) * CHUNK_COLUMNS, x_column = 8 * lane;
  int columns = p.columns - column;
  const u32 block = w_column < columns ? (column + w_column) / BLOCK_COLUMNS : 0;
  RowCursor<GENERAL, Format> upper(p.w[0], task.weights, min(first_row + g, last_row), block);
  RowCursor<GENERAL, Format> lower(p.w[gated], task.weights, min(first_row + g + (gated ? 0 : 8), last_row), block);
  VectorCursor<GENERAL, Element> vector(p, task.vector, x_column < columns ? column + x_column : 0);
  task.prefetch();
  if (Format::HAS_SCALES && p.prefetch && t < 2 && 8 * blockDim.x + TILE_COLUMNS <= columns) {
    prefetch_l2((t ? lower.codes : upper.codes) + blockDim.x / 32 * TILE_BLOCKS * BLOCK_BYTES);
  }

  u8* staging = reinterpret_cast<u8*>(shared_sums + blockDim.x / 32 * blockDim.y * WARP_SUMS) +
                thread_index() / 32 * TERMS * TERM_BYTES;
  const u32 own_x = shared_address(staging) + own_x_offset<Format>(g, t, 0);
  uint4 x[TERMS][2] = {};
  float sums[2] = {};
#pragma unroll 1
  do {
    const Blocks<Format> w[2] = {upper.read(p, columns - w_column), lower.read(p, columns - w_column)};
    griddepcontrol_wait();
    // If the next launch could start any sooner, several small launches would queue up, spread unevenly over the SMs.
    griddepcontrol_launch_dependents();

    const RawOctet<Element> raw[1] = {vector.read(p, columns - x_column)};
    const auto piece = tile_x<Format>(raw);
    __syncwarp();
#pragma unroll
    for (int term = 0; term < TERMS; term++) {
      store(staging + term * TERM_BYTES + 16 * lane, bit_cast<uint4>(piece.terms[term][0]));
    }
    __syncwarp();

    float step_sums[2] = {};
#pragma unroll
    for (int first = 0; first < LANE_BLOCKS; first += 2) {
#pragma unroll
      for (int i = 0; i < 2 * TERMS; i++) {
        const u32 address = own_x + own_x_offset<Format>(0, 0, first) + i / 2 * TERM_BYTES + 16 * (i % 2);
        if (t == g / 2) x[i / 2][i % 2] = ld_shared<uint4>(address);
      }
      multiply_two_blocks(step_sums, w, first, x);
    }
    if (w_column < columns) {
      sums[0] = fmaf(step_sums[0], piece.unit, sums[0]);
      sums[1] = fmaf(step_sums[1], piece.unit, sums[1]);
    }

    columns -= blockDim.x / 32 * TILE_COLUMNS;
    if (w_column < columns) upper.advance(), lower.advance();
    if (x_column < columns) vector.advance();
  } while (columns > 0);

  float total = (t % 2 ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, t % 2 ? sums[0] : sums[1], 1);
  total += __shfl_xor_sync(ALL_LANES, total, 2);
  if (t < 2) warp_sums()[8 * t + g] = total * Blocks<Format>::UNIT;
}
