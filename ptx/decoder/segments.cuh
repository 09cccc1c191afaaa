// Finds a token's segment, for the operations that look back over the tokens before it.
#pragma once

#include "decoder/params.cuh"

// Returns a segment of no tokens for padding.
DEVICE BatchSegment segment_of(const StepInputs& step, int token) {
  BatchSegment own = {};
  for (int number = 0; number < step.segment_count; number++) {
    const BatchSegment segment = step.segments[number];
    if (u32(token - segment.first_token) < segment.tokens) own = segment;
  }
  return own;
}
