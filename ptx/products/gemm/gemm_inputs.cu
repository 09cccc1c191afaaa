// The launches that come before the GEMM. One groups the expert ids, if there are any, and one converts x.

#include "products/gemm/gemm.cuh"
#include "products/vector.cuh"

// Shared memory has two words for each warp. The sort then has a count for each bin.
extern __shared__ __align__(8) u32 of_warps[];

namespace {

DEVICE BatchIndex place_of(const Gemv& p, u32 index) { return {index / p.sizes.inner, index % p.sizes.inner}; }

// Returns the sum over the threads before this one. Both halves of `own` are summed apart.
DEVICE u64 sum_of_earlier_threads(u64 own) {
  u64* warp_totals = reinterpret_cast<u64*>(of_warps);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u64 so_far = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 earlier = __shfl_up_sync(ALL_LANES, so_far, distance);
    if (lane >= distance) so_far += earlier;
  }
  if (lane == 31) warp_totals[warp] = so_far;
  __syncthreads();
  const u64 total = lane < warp ? warp_totals[lane] : 0;
  return so_far - own + (u64{__reduce_add_sync(ALL_LANES, u32(total >> 32))} << 32) +
         __reduce_add_sync(ALL_LANES, u32(total));
}

// Reads eight columns of a vector as they lie, or zeros past its end.
template <class Element>
DEVICE RawOctet<Element> read_octet(const Gemv& p, BatchIndex place, u32 column) {
  RawOctet<Element> raw = {};
  if (column >= p.columns) return raw;
  if constexpr (std::is_same_v<Element, Nvfp4>) {
    raw = {load<u32>(p.x.codes.at(place) + column / 2), p.x_scales(place)[p.x.scale_column(column / BLOCK_COLUMNS)]};
  } else {
    load_aligned(raw, p.x.codes.at(place) + column * sizeof(Element));
  }
  return raw;
}

// Returns the values of an octet's pair j. Those of NVFP4 are in units of DECODED_UNIT, and lack its global scale.
template <class Element>
DEVICE float2 pair_of(const RawOctet<Element>& raw, int j) {
  if constexpr (std::is_same_v<Element, Nvfp4>) {
    return __half22float2(decode(raw.codes, Decoder<half2>::scales(raw.scale), 0).pairs[j]);
  } else {
    Element values[8];
    memcpy(values, raw.words, sizeof values);
    return {values[low_column(j)], values[high_column(j)]};
  }
}

// A thread block converts one vector to float16, times the power of two that puts its largest magnitude in
// [2^14, 2^15). What that cuts from small values is far below the accuracy bound's term of 2^-36 max|x|. float32 takes
// two terms, each in stages of its own.
//
// A share is one octet of each of the four chunks in 128 columns. Each thread keeps its first share in registers, and
// reads any others twice.
template <class Element>
DEVICE void convert(const Gemv& p, const Gemm& g) {
  using Piece = VectorPiece<Element, 4>;
  const BatchIndex place = place_of(p, blockIdx.x);
  const int shares = 4 * g.k_stages / Piece::TERMS;
  RawOctet<Element> raw[4];
  const auto read = [&](u32 share) {
#pragma unroll
    for (int t = 0; t < 4; t++)
      raw[t] = read_octet<Element>(p, place, share / 4 * GEMM_COLUMNS + t * CHUNK_COLUMNS + share % 4 * 8);
  };

  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const u32 seat = p.expert_count ? g.seat_of[blockIdx.x] : place.outer * g.outer_seats + place.inner;
  float own_largest = 0;
#pragma unroll 1
  for (int share = (shares - 1) / blockDim.x * blockDim.x + threadIdx.x; share >= 0; share -= blockDim.x) {
    read(share);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const auto [low, high] = pair_of(raw[i / 4], i % 4);
      own_largest = fmaxf(own_largest, fmaxf(fabsf(low), fabsf(high)));
    }
  }
  const u32 lane = threadIdx.x % 32, largest = largest_among<WHOLE_WARP>(bit_cast<u32>(own_largest));
  if (lane == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  Piece piece;
  const float gain = piece.template choose_gain<WHOLE_WARP>(lane < blockDim.x / 32 ? of_warps[lane] : 0);
  if (threadIdx.x == 0) g.seats[seat] = {place, piece.unit * p.x_scale.at(place, 0)};

#pragma unroll 1
  for (u32 share = threadIdx.x; share < shares; share += blockDim.x) {
    if (share != threadIdx.x) read(share);
#pragma unroll
    for (int n = 0; n < 4 * Piece::TERMS; n++) {
      const int j = n / Piece::TERMS, term = n % Piece::TERMS;
      const auto pair = [&](int t) {
        const float2 values = pair_of(raw[t], j);
        const float low = values.x * gain, high = values.y * gain;
        const half2 head = __floats2half2_rn(low, high);
        return bit_cast<u32>(term ? __floats2half2_rn(low - __low2float(head), high - __high2float(head)) : head);
      };
      u8* group = g.x + (u64{stage_of(g, share / 4, term)} * g.groups + seat / 8) * X_GROUP_BYTES;
      store(group + x_piece_offset(seat, share % 4 / 2, 2 * j + share % 2), uint4{pair(0), pair(1), pair(2), pair(3)});
    }
  }
}

}  // namespace

// grid x: vectors
#define CONVERT(name, Element, registers)                                                  \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p,   \
                                                         const __grid_constant__ Gemm g) { \
    convert<Element>(p, g);                                                                \
  }
CONVERT(gemm_convert_nvfp4, Nvfp4, 64)
CONVERT(gemm_convert_float16, half, 40)
CONVERT(gemm_convert_bfloat16, nv_bfloat16, 40)
CONVERT(gemm_convert_float32, float, 64)

// One thread block gives each id a seat beside those of the same expert, and lists the passes. Ids that select no
// weights have bins too, so that their results are written like any others. The order of the seats within a bin is
// left to chance, since no result depends on it.
extern "C" __global__ __launch_bounds__(32 * GEMM_SORT_WARPS) void gemm_sort(const __grid_constant__ Gemv p,
                                                                             const __grid_constant__ Gemm g) {
  constexpr int THREADS = 32 * GEMM_SORT_WARPS, FIRST_EXPERT_BIN = -ID_TOO_LARGE, IN_FLIGHT = 8;
  u32* counts = of_warps + 2 * GEMM_SORT_WARPS;
  const u32 bins = FIRST_EXPERT_BIN + p.expert_count, ids = p.sizes.outer * p.sizes.inner;
  // Counts each id in its bin, and calls visit(its index, the count before).
  const auto count_ids = [&](auto visit) {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < ids; first += IN_FLIGHT * THREADS) {
      int experts[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) experts[n] = expert_at(p, place_of(p, min(first + n * THREADS, ids - 1)));
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) {
        if (first + n * THREADS < ids) visit(first + n * THREADS, atomicAdd(counts + FIRST_EXPERT_BIN + experts[n], 1));
      }
    }
    __syncthreads();
  };
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) counts[bin] = 0;
  __syncthreads();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  count_ids([](u32, u32) {});

  const u32 each = (bins + THREADS - 1) / THREADS, first = min(threadIdx.x * each, bins), end = min(first + each, bins);
  const auto passes_for = [&](u32 count) { return (count + p.vectors - 1) / p.vectors; };
  const auto seats_for = [](u32 count) { return (count + 7) / 8 * 8; };
  u64 own = 0;
  for (u32 bin = first; bin < end; bin++) own += u64{passes_for(counts[bin])} << 32 | seats_for(counts[bin]);
  const u64 earlier = sum_of_earlier_threads(own);
  u32 pass = earlier >> 32, seat = earlier;
  for (u32 bin = first; bin < end; bin++) {
    const u32 count = counts[bin];
    for (u32 done = 0; done < count; done += p.vectors) {
      g.passes[pass++] = {int(bin) - FIRST_EXPERT_BIN, seat + done, min(p.vectors, count - done)};
    }
    counts[bin] = seat, seat += seats_for(count);
  }
  if (threadIdx.x == THREADS - 1) *g.pass_count = pass;
  __syncthreads();
  count_ids([&](u32 index, u32 seat) { g.seat_of[index] = seat; });
}
