// Finds work that uses device memory without waiting for the work on another stream that wrote it.
//
// The rig runs a kernel as soon as it is launched, so such work would get the right bytes here, and wrong ones on a GPU.
#pragma once

#include "streams.h"

#include <string>

namespace simgpu {

// Notes that the operation which was queued last on this stream writes the range.
void note_write(const Stream &stream, Range range, const std::string &operation);

// Whether an operation that is queued now could find the range unwritten. If so, the race is counted and reported.
bool report_race(const Stream &stream, Range range, const std::string &operation);

} // namespace simgpu
