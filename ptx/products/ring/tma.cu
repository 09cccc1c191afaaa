// The ring of ring.cuh, with codes fetched by TMA.
//
// A tensor map's axes are (bytes of a row, rows, inner, outer), and its box is 128 bytes of half of a stage's rows. The
// engine swizzles the box, and fills with zeros past the last row and column.

#include "products/ring/ring_kernel.cuh"

namespace {

// Fetches a stage's codes. Each of the first lanes issues one copy, for the upper or the lower half of the rows of one
// box.
struct BoxFetcher {
  const Ring& ring;
  const CUtensorMap* map;
  int4 corner;
  u32 lane;
  bool has_box;

  DEVICE BoxFetcher(const Gemv& p, const Pass& pass, const Ring& ring, const CUtensorMap* first,
                    const CUtensorMap* second)
      : ring(ring), lane(ring.lane()) {
    const Half half(p, pass, ring, lane % 2);
    const Strided& codes = p.w[half.side].codes;
    map = half.side ? second : first;
    // A broadcast axis has length 1 in the map.
    corner = make_int4(ring.boxes > 1 ? lane / 2 * BOX_ROW_BYTES : 0, half.first_row,
                       codes.inner ? pass.weights.inner : 0, codes.outer ? pass.weights.outer : 0);
    has_box = lane < 2 * ring.boxes && half.rows > 0;
  }

  DEVICE void fetch(u32 tile, u32 stage) const {
    if (!has_box) return;
    const u32 bytes = ring.half_rows * BOX_ROW_BYTES;
    // This lane has seen the consumers free the stage, and the fence carries that order over to TMA. A fence in the
    // consumers would be just as correct, but costs up to 2%.
    fence_proxy_async();
    mbarrier_expect_tx(ring.has_weights(stage), bytes);
    cp_async_bulk_tensor_4d(shared_address(ring.codes(stage)) + lane * bytes, map,
                            make_int4(tile * ring.boxes * BOX_ROW_BYTES + corner.x, corner.y, corner.z, corner.w),
                            ring.has_weights(stage), createpolicy_evict_first());
  }
};

template <int WIDTH, class Format, class Element>
DEVICE void tma(const Gemv& p, const CUtensorMap* first, const CUtensorMap* second) {
  if (threadIdx.x == 0) prefetch_tensormap(first);
  run_ring<WIDTH, Format, Element>(
      p, [&](const Pass& pass, const Ring& ring) { return BoxFetcher(p, pass, ring, first, second); });
}

}  // namespace

#define TMA_KERNEL(name, width, Format, Element, registers)                                            \
  extern "C" __global__ __maxnreg__(registers) void name(const __grid_constant__ Gemv p,               \
                                                         const __grid_constant__ TensorMaps<2> maps) { \
    tma<width, Format, Element>(p, &maps.of[0], &maps.of[1]);                                          \
  }

RING_KERNELS(TMA_KERNEL, tma)
