// PTX wrappers for clusters of thread blocks. Before Hopper, a cluster is a single thread block.
#pragma once

#include "wrappers/types.cuh"

#if __CUDA_ARCH__ >= 900
// cluster_rank and cluster_index read their register again at each call, as fresh_thread_x does.
DEVICE u32 cluster_rank() {
  u32 rank;
  asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns the cluster's index along x. In a launch without clusters, each thread block counts as one.
DEVICE u32 cluster_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Only this thread's accesses to its own thread block's shared memory are ordered before the arrival. Ordering all
// others too takes much longer.
DEVICE void cluster_arrive() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Loads from the shared memory of the cluster's thread block with that rank.
DEVICE float4 ld_cluster(u32 address, u32 rank) {
  float4 values;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
      : "r"(address), "r"(rank)
      : "memory");
  return values;
}
#else
DEVICE u32 cluster_rank() { return 0; }
DEVICE u32 cluster_index() { return blockIdx.x; }
DEVICE void cluster_arrive() { __trap(); }
DEVICE void cluster_arrive_relaxed() { __trap(); }
DEVICE void cluster_wait() { __trap(); }
DEVICE float4 ld_cluster(u32, u32) { return __trap(), float4{}; }
#endif
