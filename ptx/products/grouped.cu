// Experts for a few tokens. As in direct.cu, weights go straight into registers, but the tensor core's eight columns
// are up to eight vectors that chose the same expert. Those make a pass.
//
// Each thread block groups the ids once. An item is one pass's product with cta_rows rows, and the thread blocks take
// equal runs of the list of items. In a thread block, each team of warps has 16 of an item's rows, or 8 of gate's and 8
// of up's. A team's warps stand side by side along all of K, with 256 columns each:
//
//              warp 0     warp 1    ...
//            +----------+----------+-----
//   item n   |          |          |          being multiplied
//   n + 1    |          |          |          being loaded, once item n has left its registers
//   n + 2    |          |          |          being fetched into L2
//            +----------+----------+-----
//   x        |          |          |          stays in registers for all of a pass's items
//
// It takes aligned operands with row-major scales, K a multiple of 64, whole items, 16-bit x, and no bias or residual.

#include "products/chunk.cuh"
#include "products/epilogue.cuh"
#include "products/prefix_sums.cuh"
#include "wrappers/arithmetic.cuh"

namespace {

constexpr int PASS_VECTORS = 8, WARP_COLUMNS = 256, RUNS = 2;

struct Pass {
  u16 bin, skipped;  // Earlier passes have `skipped` of the bin's vectors.
};

// Shared memory, in order. nvfp4/_plan/kernels/grouped.py adds up the same sizes.
struct Tables {
  float4* sums;  // [item % 2][thread]
  u32 *members, *warp_totals, *counts;
  Pass* passes;
  u16* bin_of;

  DEVICE Tables(const Gemv& p, u8* memory)
      : sums(reinterpret_cast<float4*>(memory)),
        members(reinterpret_cast<u32*>(sums + 2 * blockDim.x)),
        warp_totals(members + blockDim.x / 32 * PASS_VECTORS),
        counts(warp_totals + blockDim.x / 32),
        passes(reinterpret_cast<Pass*>(counts + FIRST_EXPERT_BIN + p.expert_count)),
        bin_of(reinterpret_cast<u16*>(passes + p.sizes.outer * p.sizes.inner)) {}
};

// Every thread block finds the same list of passes, since only the counts of ids decide it.
struct Grouping {
  const Gemv& p;
  const Tables& tables;
  const u32 ids = p.sizes.outer * p.sizes.inner, bins = FIRST_EXPERT_BIN + p.expert_count;

  // Calls visit(index, bin) for each id. An id may be read both before the wait and after it, so L1 must not keep it.
  template <class Visit>
  DEVICE void read_ids(Visit visit) const {
#pragma unroll 2
    for (u32 i = threadIdx.x; i < ids; i += blockDim.x) {
      const u8* address = p.experts.at(place_of(p, i));
      const i64 id = p.experts_type == Type::int64 ? load_global<long long>(address) : load_global<int>(address);
      visit(i, FIRST_EXPERT_BIN + expert_of(p, id));
    }
  }

  DEVICE void clear() const {
    for (u32 bin = threadIdx.x; bin < bins; bin += blockDim.x) tables.counts[bin] = 0;
    __syncthreads();
  }

  // Returns the number of passes.
  DEVICE u32 list_passes() const {
    read_ids([&](u32 i, u32 bin) { tables.bin_of[i] = bin, atomicAdd(tables.counts + bin, 1); });
    __syncthreads();
    u32 own = 0;
    for (u32 bin = threadIdx.x; bin < bins; bin += blockDim.x)
      own += (tables.counts[bin] + PASS_VECTORS - 1) / PASS_VECTORS;
    auto [number, total] = prefix_sums(own, tables.warp_totals, threadIdx.x);
    for (u32 bin = threadIdx.x; bin < bins; bin += blockDim.x) {
      for (u32 done = 0; done < tables.counts[bin]; done += PASS_VECTORS)
        tables.passes[number++] = {u16(bin), u16(done)};
    }
    __syncthreads();
    return total;
  }

  DEVICE bool have_ids_changed() const {
    bool differs = false;
    read_ids([&](u32 i, u32 bin) { differs |= tables.bin_of[i] != bin; });
    return __syncthreads_or(differs);
  }

  // A warp lists the indices of a pass's ids in `members`, and returns how many there are.
  DEVICE u32 find_members(Pass pass, u32* members) const {
    const u32 lane = threadIdx.x % 32;
    u32 seen = -pass.skipped;  // For the skipped ids, this wraps around to a huge number.
    __syncwarp();
#pragma unroll 4
    for (u32 i = lane; i - lane < ids; i += 32) {
      const bool is_member = i < ids && tables.bin_of[i] == pass.bin;
      const u32 lanes = __ballot_sync(ALL_LANES, is_member), rank = seen + __popc(lanes & (1u << lane) - 1);
      if (is_member && rank < PASS_VECTORS) members[rank] = i;
      seen += __popc(lanes);
    }
    __syncwarp();
    return min(seen, PASS_VECTORS);
  }
};

// A position in the list of items.
struct Cursor {
  u32 pass, first_row;

  DEVICE void advance(const Gemv& p) {
    if ((first_row += p.cta_rows) == p.rows) first_row = 0, pass++;
  }
};

// What a lane has of each item: two chunks of two rows. Lane 4g+t has row g of gate's and of up's, or else rows g and
// g+8 of its team's.
template <class Format, bool GATED>
struct Share {
  const Gemv& p;
  const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, warp = warp_number();
  const u32 team = warp / p.team_warps, member = warp - team * p.team_warps;

  DEVICE u32 column(int run) const { return member * WARP_COLUMNS + Format::chunk(t, run) * CHUNK_COLUMNS; }
  DEVICE u32 row(int half) const { return GATED ? 8 * team + g : 16 * team + g + 8 * half; }
  // The first and the last warp of a team take turns to finish an item.
  DEVICE bool finishes(int items_left) const { return member == (items_left % 2 ? p.team_warps - 1 : 0); }
};

template <class Format>
struct Loaded {
  static constexpr int CHUNK_WORDS = 2 * Format::BLOCK_BYTES / 4;
  u32 codes[2][RUNS * CHUNK_WORDS], scales[2];
  float global_scales[2];  // Only the warp that finishes the item loads these.
};

// Loads the weights of one item after another. A lane past K reads its rows' first columns, and its x is zero.
template <class Format, bool GATED>
struct WeightLoader {
  const Gemv& p;
  const Tables& tables;
  const Share<Format, GATED>& share;
  Cursor item;
  int expert;
  const u8 *codes[2], *scales[2];

  DEVICE u32 block(int run) const { return share.column(run) < p.columns ? share.column(run) / BLOCK_COLUMNS : 0; }

  DEVICE void find_rows() {
    expert = tables.passes[item.pass].bin - FIRST_EXPERT_BIN;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Matrix& w = p.w[GATED ? half : 0];
      codes[half] = w.codes.at({u32(expert), 0}, item.first_row + share.row(half)) + block(0) * Format::BLOCK_BYTES;
      scales[half] = w.scales.at({u32(expert), 0}, item.first_row + share.row(half)) + block(0);
    }
  }

  // `left` counts the thread block's items from this one on.
  DEVICE void load_next(Loaded<Format>& loaded, int left, bool is_first) {
    if (left == 0) return;
    if (is_first || item.first_row == 0) find_rows();
    const bool has_next = left > 1 && item.first_row + p.cta_rows < p.rows;
#pragma unroll
    for (int half = 0; half < 2 && expert >= 0; half++) {
      const int side = GATED ? half : 0;
      const auto eight_words = [&](int first) -> u32(&)[8] {
        return reinterpret_cast<u32(&)[8]>(loaded.codes[half][first]);
      };
      ld_global_streaming(eight_words(0), codes[half]);
      if constexpr (Format::HAS_SCALES) {
        loaded.scales[half] = ld_global_four_scales(scales[half]);
      } else {
        ld_global_streaming(eight_words(8), codes[half] + int(block(1) - block(0)) * Format::BLOCK_BYTES);
      }
      if (share.finishes(left)) {
        loaded.global_scales[half] = p.w_scale[side].at({u32(expert), 0}, item.first_row + share.row(half));
      }
      codes[half] += p.cta_rows * p.w[side].codes.step, scales[half] += p.cta_rows * p.w[side].scales.step;
      // An item of FP8 is large enough to keep memory busy by itself.
      if (Format::HAS_SCALES && has_next) prefetch_l2(codes[half]), prefetch_l2(scales[half]);
    }
    item.advance(p);
  }
};

// Multiplies the items of one pass. Lane 4g+t has its own columns of vector g, and gets sums for vectors 2t and 2t+1.
template <class Format, class Element, bool GATED>
struct Multiplier {
  using Form = VectorForm<Format, Element>;
  using Pair = typename Form::Pair;

  const Gemv& p;
  const Share<Format, GATED>& share;
  Octet<Pair> x[RUNS][4];
  float2 units[RUNS];
  u8* out[2];  // These are null where the pass has no such vector.
  int expert;

  DEVICE void start(const Grouping& grouping, Pass pass) {
    u32* members = grouping.tables.members + share.warp * PASS_VECTORS;
    const u32 vectors = grouping.find_members(pass, members), t = share.t;
    const u8* own = p.x.codes.at(place_of(p, members[share.g < vectors ? share.g : 0]));
    RawOctet<Element> raw[RUNS][4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const u32 column = share.column(run);
      if (share.g < vectors && column < p.columns) load_aligned(raw[run], own + column * sizeof(Element));
    }
    expert = pass.bin - FIRST_EXPERT_BIN;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      out[i] = 2 * t + i < vectors ? p.out.at(place_of(p, members[2 * t + i]), share.row(0)) : nullptr;
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      typename Form::Piece pieces[1];
      if constexpr (Form::HAS_UNIT_FOR_EACH_RUN) {
        pieces[0] = normalize<FOUR_IN_A_ROW>(raw[run]);
      } else {
        pieces[0] = reorder(raw[run]);
        if constexpr (Form::HAS_UNITS) lift_subnormals<FOUR_IN_A_ROW>(pieces);
      }
      memcpy(x[run], pieces[0].terms[0], sizeof x[run]);
      const float unit = pieces[0].unit * Chunk<Format, Pair>::UNIT;
      units[run] = {unit, unit};
      if (Form::HAS_UNITS) units[run] = {__shfl_sync(ALL_LANES, unit, 8 * t), __shfl_sync(ALL_LANES, unit, 8 * t + 4)};
    }
  }

  DEVICE float4 multiply(const Loaded<Format>& w) const {
    float sums[4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      Chunk<Format, Pair> chunks[2];
#pragma unroll
      for (int half = 0; half < 2; half++) {
        memcpy(&chunks[half], w.codes[half] + run * w.CHUNK_WORDS, 4 * w.CHUNK_WORDS);
        if constexpr (Format::HAS_SCALES) chunks[half].scales = Decoder<Pair>::scales(w.scales[half] >> 16 * run);
      }
      float products[4] = {};
#pragma unroll
      for (int i = 0; i < 4; i++) multiply_add(products, chunks[0].octet(i), chunks[1].octet(i), x[run][i]);
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = fmaf(products[i], i % 2 ? units[run].y : units[run].x, sums[i]);
    }
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  // One warp of the team adds up the sums of all, in order, and writes the results.
  DEVICE void finish(u32 first_row, const float4* all_sums, float2 scales) const {
    const float4* parts = all_sums + share.team * p.team_warps * 32 + threadIdx.x % 32;
    float4 total = {};
#pragma unroll 2
    for (u32 other = 0; other < p.team_warps; other++) {
      const float4 part = parts[32 * other];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    with_type(p.out_type, [&](auto two) {
      const auto write = [&](int i, u32 row, float y) {
        const decltype(two.x) result = expert < 0 ? product_without_weights(expert) : y;
        if (out[i]) store_global(out[i] + row * sizeof result, result);
      };
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const float upper = (i ? total.y : total.x) * scales.x, lower = (i ? total.w : total.z) * scales.y;
        if (GATED) {
          write(i, first_row, activated_gate(p.activation, upper) * lower);
        } else {
          write(i, first_row, activated_result(p.activation, upper));
          write(i, first_row + 8, activated_result(p.activation, lower));
        }
      }
    });
  }
};

template <class Format, class Element, bool GATED>
DEVICE void grouped(const Gemv& p) {
  extern __shared__ __align__(16) u8 memory[];
  const Tables tables(p, memory);
  const Grouping grouping = {p, tables};
  const Share<Format, GATED> share = {p};
  WeightLoader<Format, GATED> loader = {p, tables, share};
  Multiplier<Format, Element, GATED> multiplier = {p, share};
  Loaded<Format> loaded = {};
  Cursor present;
  int left;  // This counts the thread block's items from the present one on.

  // With p.prefetch, the ids were probably written long ago. So the first weights are loaded before the wait, by ids
  // that are then checked.
#pragma unroll 1
  for (bool is_a_guess = p.prefetch;; is_a_guess = false) {
    grouping.clear();
    if (!is_a_guess) griddepcontrol_wait();
    const u32 each_pass = p.rows / p.cta_rows, items = grouping.list_passes() * each_pass;
    const u32 each = items / gridDim.x, longer = items % gridDim.x, first = blockIdx.x * each + min(blockIdx.x, longer);
    left = each + (blockIdx.x < longer);
    loader.item = present = {first / each_pass, first % each_pass * p.cta_rows};
    loader.load_next(loaded, left, true);
    griddepcontrol_wait();
    if (!is_a_guess || !grouping.have_ids_changed()) break;
  }
  griddepcontrol_launch_dependents();

#pragma unroll 1
  for (u32 started = UINT32_MAX; left > 0; left--, present.advance(p)) {
    if (present.pass != started) multiplier.start(grouping, tables.passes[started = present.pass]);
    float4* sums = tables.sums + left % 2 * blockDim.x;
    sums[threadIdx.x] = multiplier.multiply(loaded);
    const float2 scales = {loaded.global_scales[0], loaded.global_scales[1]};
    loader.load_next(loaded, left - 1, false);
    __syncthreads();
    if (share.finishes(left)) multiplier.finish(present.first_row, sums, scales);
  }
}

}  // namespace

#define KERNEL(name, Format, Element, gated)                                         \
  extern "C" __global__ __maxnreg__(128) void name(const __grid_constant__ Gemv p) { \
    grouped<Format, Element, gated>(p);                                              \
  }
#define KERNELS(name, Format, Element)         \
  KERNEL(name##_plain, Format, Element, false) \
  KERNEL(name##_gated, Format, Element, true)

KERNELS(grouped_nvfp4_float16, Nvfp4, half)
KERNELS(grouped_nvfp4_bfloat16, Nvfp4, nv_bfloat16)
KERNELS(grouped_fp8_float16, Fp8, half)
KERNELS(grouped_fp8_bfloat16, Fp8, nv_bfloat16)
