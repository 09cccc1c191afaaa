// Up to 16 vectors a pass, with weights arriving through a ring of stages in shared memory.
// tma.cu and cp_async.cu differ only in how a stage's codes are fetched.
//
// A stage has one tile of 16 rows by 256 columns for each consumer warp:
//
//                  k_warps tiles: a slab of K
//                 +--------+--------+--------+--------+
//      m_warps    | warp 0 | warp 1 | warp 2 | warp 3 |   a band of rows
//      tiles      | warp 4 | warp 5 | warp 6 | warp 7 |
//                 +--------+--------+--------+--------+
//
// Stages go down all of the thread block's bands (gate's, then up's) before the next slab. So a
// warp reads its 256 columns of x once, into registers, and K can be any length. Each tile's sums
// are added to a partial sum in shared memory that only that warp touches.
#pragma once

#include "async_copy.cuh"
#include "task.cuh"
#include "vector.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256;
constexpr int TILE_ROW_BYTES = TILE_COLUMNS / 2, TILE_ROW_SCALES = TILE_COLUMNS / BLOCK_COLUMNS;
constexpr int PRODUCER_THREADS = 64, MAX_K_WARPS = 8;

// Shared memory, in order; nvfp4/_plan/ring.py adds up the same sizes.
//   codes     [stage][k_warp][row][128 bytes], each row's 16-byte pieces XORed with row % 8
//   scales    [stage][row][k_warp][16 bytes], rows padded to an odd number of pieces
//   barriers  [stage][full, empty]
//   partial   [side][band][warp][the lanes that hold wanted vectors] float4
// The XOR and the padding keep eight rows in different banks.
struct Ring {
  int k_warps, warps, band_rows, bands, sides, stages;
  int code_bytes, scale_pitch, scale_bytes;
  u8* memory;

  DEVICE Ring(const Gemv& p, const Task& task, u8* memory) : memory(memory) {
    k_warps = 1 << p.k_warps_log2;
    warps = k_warps * p.m_warps;
    band_rows = p.m_warps * TILE_ROWS;
    bands = ceil_div(task.rows, band_rows);
    sides = 1 + p.gated;
    stages = p.stages;
    code_bytes = warps * TILE_ROWS * TILE_ROW_BYTES;
    scale_pitch = (k_warps | 1) * TILE_ROW_SCALES;
    scale_bytes = band_rows * scale_pitch;
  }

  DEVICE u32 codes(int stage) const { return shared_address(memory) + stage * code_bytes; }
  DEVICE u8* scales(int stage) const { return memory + stages * code_bytes + stage * scale_bytes; }
  DEVICE u32 full(int stage) const { return shared_address(scales(stages)) + 16 * stage; }
  DEVICE u32 empty(int stage) const { return full(stage) + 8; }
  DEVICE float4* partial() const { return reinterpret_cast<float4*>(scales(stages) + 16 * stages); }
};

struct RingPosition {
  int stage = 0;
  u32 lap = 0;  // its parity

  DEVICE void advance(const Ring& ring) {
    if (++stage == ring.stages) stage = 0, lap ^= 1;
  }
};

// The part of the weights that one stage holds.
struct StageSource {
  int side;
  u32 first_row;
  int rows, first_column;
};

// Whether every row of `operand` starts on a multiple of 16 bytes.
DEVICE bool rows_are_aligned(const Strided& operand) {
  return (reinterpret_cast<i64>(operand.data) | operand.outer | operand.inner | operand.step) % 16 == 0;
}

// Scales come by cp.async in both kernels. A tensor map could not take rows that are aligned to
// only 4 bytes, nor 16 rows of the blocked layout. Zeros fill in past K, so padding is never read.
template <int WIDTH>
DEVICE void fetch_scales(const Gemv& p, const Task& task, const Ring& ring, int stage, StageSource source) {
  const Matrix& w = p.w[source.side];
  const int pieces_log2 = p.k_warps_log2 + (WIDTH == 4 ? 2 : 0);
  const int offset = (threadIdx.x & ((1 << pieces_log2) - 1)) * WIDTH;
  const int block = (source.first_column >> 4) + offset;
  const int bytes = max(0, min(WIDTH, (p.columns >> 4) - block));
  const u8* column = w.scales.at(task.weights) + (bytes ? w.scale_column(block) : 0);
  const u32 target = shared_address(ring.scales(stage)) + offset;
#pragma unroll 2
  for (int row = threadIdx.x >> pieces_log2; row < source.rows; row += PRODUCER_THREADS >> pieces_log2) {
    cp_async<WIDTH>(target + row * ring.scale_pitch, column + w.scale_row(source.first_row + row), bytes,
                    createpolicy_evict_first());
  }
}

template <class FetchCodes>
DEVICE void produce(const Gemv& p, const Task& task, const Ring& ring, FetchCodes fetch_codes) {
  const bool wide_scales = !p.w[0].blocked() && !p.w[1].blocked() && rows_are_aligned(p.w[0].scales) &&
                           rows_are_aligned(p.w[1].scales);
  RingPosition at;
  for (int column = 0; column < p.columns; column += ring.k_warps * TILE_COLUMNS) {
    for (int side = 0; side < ring.sides; side++) {
      for (int row = 0; row < task.rows; row += ring.band_rows, at.advance(ring)) {
        const StageSource source = {side, task.first_row + row, min(ring.band_rows, task.rows - row), column};
        mbarrier_wait(ring.empty(at.stage), at.lap ^ 1);
        fetch_codes(task, ring, at.stage, source);
        if (wide_scales) {
          fetch_scales<16>(p, task, ring, at.stage, source);
        } else {
          fetch_scales<4>(p, task, ring, at.stage, source);
        }
        cp_async_mbarrier_arrive(ring.full(at.stage));
      }
    }
  }
  cp_async_wait_all();
}

// A consumer warp. Lane 4g+t reads vectors g and g+8, and ends with rows g and g+8 of vectors 2t
// and 2t+1 in each group of eight.
template <int GROUPS, int TERMS>
struct Consumer {
  static constexpr int OCTETS = TILE_COLUMNS / 32;  // of each row, for each lane
  using Vectors = VectorPiece<OCTETS, TERMS>[GROUPS];

  const Gemv& p;
  const Task& task;
  const Ring& ring;
  int warp, k_warp, first_row, lane, g, t, vectors;
  int tile_slots, slot;  // in `partial`

  DEVICE Consumer(const Gemv& p, const Task& task, const Ring& ring) : p(p), task(task), ring(ring) {
    warp = (threadIdx.x - PRODUCER_THREADS) / 32;
    k_warp = warp & (ring.k_warps - 1);
    first_row = (warp >> p.k_warps_log2) * TILE_ROWS;
    lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    vectors = min(p.vectors, p.inner_size - int(task.vector.inner));
    const int lanes_per_row = GROUPS == 1 ? (p.vectors + 1) / 2 : 4;
    tile_slots = GROUPS * 8 * lanes_per_row;
    slot = g * lanes_per_row + t;
  }

  DEVICE bool holds_results(int group) const { return 8 * group + 2 * t < vectors; }

  DEVICE VectorReader<OCTETS, 32, true> reader(int vector, int slab) const {
    return {p, {task.vector.outer, task.vector.inner + vector}, slab + k_warp * TILE_COLUMNS + 8 * t,
            vector < vectors ? p.columns : 0};
  }

  DEVICE void read_x(Vectors& x, int slab) const {
    if constexpr (GROUPS == 1) {
      read_vectors(x, {reader(g, slab)}, p.x_type);
    } else {
      read_vectors(x, {reader(g, slab), reader(g + 8, slab)}, p.x_type);
    }
  }

  // ldmatrix gives lane t the columns 32i + 8t to 32i + 8t + 7, which are in block 2i + t/2.
  DEVICE void multiply_tile(float (&sums)[GROUPS][TERMS][4], const Vectors& x, int stage) const {
    const u8* scales = ring.scales(stage) + (first_row + g) * ring.scale_pitch + k_warp * TILE_ROW_SCALES;
    const uint4 upper_scales = load<uint4>(scales), lower_scales = load<uint4>(scales + 8 * ring.scale_pitch);
    const u32 own_blocks = t < 2 ? 0x6420 : 0x7531;
    const u32 upper_bytes[] = {prmt(upper_scales.x, upper_scales.y, own_blocks),
                               prmt(upper_scales.z, upper_scales.w, own_blocks)};
    const u32 lower_bytes[] = {prmt(lower_scales.x, lower_scales.y, own_blocks),
                               prmt(lower_scales.z, lower_scales.w, own_blocks)};
    const u32 codes = ring.codes(stage) + (k_warp * ring.band_rows + first_row + lane % 16) * TILE_ROW_BYTES +
                      (lane / 16 ^ lane % 8) * 16;
#pragma unroll
    for (int i = 0; i < OCTETS; i += 2) {
      const uint4 words = ldmatrix_x4(codes ^ i * 16);
      const half2 upper_pair = decode_scales(upper_bytes[i / 4] >> i % 4 * 8);
      const half2 lower_pair = decode_scales(lower_bytes[i / 4] >> i % 4 * 8);
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const Octet upper = decode(j ? words.z : words.x, upper_pair, j);
        const Octet lower = decode(j ? words.w : words.y, lower_pair, j);
#pragma unroll
        for (int n = 0; n < GROUPS * TERMS; n++) {
          multiply_add(sums[n / TERMS][n % TERMS], upper, lower, x[n / TERMS].terms[n % TERMS][i + j]);
        }
      }
    }
  }

  DEVICE void accumulate() const {
    RingPosition at;
    for (int slab = 0; slab < p.columns; slab += ring.k_warps * TILE_COLUMNS) {
      Vectors x;
      read_x(x, slab);
      float2 units[GROUPS];
#pragma unroll
      for (int n = 0; n < GROUPS; n++) {
        units[n] = {__shfl_sync(ALL_LANES, x[n].unit, 8 * t), __shfl_sync(ALL_LANES, x[n].unit, 8 * t + 4)};
      }
      float4* partial = ring.partial() + warp * tile_slots + slot;
#pragma unroll 1
      for (int left = ring.sides * ring.bands; left; left--, at.advance(ring), partial += ring.warps * tile_slots) {
        float sums[GROUPS][TERMS][4] = {};
        mbarrier_wait(ring.full(at.stage), at.lap);
        multiply_tile(sums, x, at.stage);
        __syncwarp();
        if (lane == 0) mbarrier_arrive(ring.empty(at.stage));
#pragma unroll
        for (int n = 0; n < GROUPS; n++) {
          if (!holds_results(n)) continue;
          const auto sum = [&](int i) { return TERMS == 1 ? sums[n][0][i] : sums[n][0][i] + sums[n][TERMS - 1][i]; };
          const float4 before = slab ? partial[32 * n] : float4{};
          partial[32 * n] = {fmaf(sum(0), units[n].x, before.x), fmaf(sum(1), units[n].y, before.y),
                             fmaf(sum(2), units[n].x, before.z), fmaf(sum(3), units[n].y, before.w)};
        }
      }
    }
  }

  // Tiles are numbered down the rows, and `group` is a group of eight vectors.
  DEVICE float4 total(int tile, int group) const {
    const float4* partial = ring.partial() + tile * ring.k_warps * tile_slots + 32 * group + slot;
    float4 sum = {};
#pragma unroll 4
    for (int i = 0; i < ring.k_warps; i++) {
      const float4 part = partial[i * tile_slots];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  DEVICE void finish() const {
    const int tiles = ring.bands * p.m_warps;
#pragma unroll 1
    for (int job = warp; job < tiles * GROUPS; job += ring.warps) {
      const int tile = job / GROUPS, group = job % GROUPS;
      if (!holds_results(group)) continue;
      const float4 sum = total(tile, group), up = p.gated ? total(tiles + tile, group) : float4{};
      const int row = tile * TILE_ROWS + g;
#pragma unroll
      for (int odd = 0; odd < 2; odd++) {
        const int vector = 8 * group + 2 * t + odd;
        if (vector >= vectors) break;
        const Epilogue epilogue(p, task, vector);
        if (row < task.rows) epilogue.finish(task.first_row + row, odd ? sum.y : sum.x, odd ? up.y : up.x);
        if (row + 8 < task.rows) epilogue.finish(task.first_row + row + 8, odd ? sum.w : sum.z, odd ? up.w : up.z);
      }
    }
  }
};

// fetch_codes(task, ring, stage, source) is called by every producer thread.
template <int GROUPS, int TERMS, class FetchCodes>
DEVICE void run_ring(const Gemv& p, FetchCodes fetch_codes) {
  extern __shared__ __align__(1024) u8 memory[];  // as the 128-byte swizzle demands
  griddepcontrol_launch_dependents();
  const Task task(p, p.vectors);
  if (task.done) return;
  const Ring ring(p, task, memory);
  if (threadIdx.x < ring.stages) {
    mbarrier_init(ring.full(threadIdx.x), PRODUCER_THREADS);
    mbarrier_init(ring.empty(threadIdx.x), ring.warps);
    fence_mbarrier_init();
  }
  __syncthreads();

  const Consumer<GROUPS, TERMS> consumer(p, task, ring);
  if (threadIdx.x < PRODUCER_THREADS) {
    produce(p, task, ring, fetch_codes);
    task.prefetch_epilogue(p);
  } else {
    griddepcontrol_wait();
    consumer.accumulate();
  }
  __syncthreads();
  if (threadIdx.x >= PRODUCER_THREADS) consumer.finish();
}

// Named by the vectors in a pass, then by whether x is float32. nvfp4/_plan/ring.py knows the registers.
#define RING_KERNELS(KERNEL, name) \
  KERNEL(name##_8, 1, 1, 96)       \
  KERNEL(name##_16, 2, 1, 168)     \
  KERNEL(name##_8_f32, 1, 2, 168)  \
  KERNEL(name##_16_f32, 2, 2, 255)
