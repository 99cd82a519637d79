// A strict model of CUDA's driver API, after its documentation. It is built as libcuda.so.1.
//
// - The CPU faults on a device pointer.
// - A copy runs late: once it has been waited for or asked after three times, or after 2 ms. Each
//   stream keeps its order, and streams keep none with each other.
// - A call needs the context that the documentation says. A handle that has been destroyed, or a
//   copy of memory that has been freed, ends the process.
// - As seen on a real GPU: unmapping, unpinning and loading a module wait for all streams of the
//   context, and hold up other threads' copies meanwhile. One callback runs at a time.
// - Its only kernel is Towline's for copies, whose code it does not run.
// - IPC works between processes, and not within one. A forked child cannot use CUDA.
//
// There are two GPUs. It has only the calls that Towline and its tests make, and these:
#pragma once

#include <cuda.h>

#include <cstdint>

extern "C" {

// After `skip` more calls of that function, `times` of them fail. "*" names all that return a
// CUresult. "copy" names the running of a copy, whose error then sticks to its context.
void cuda_model_fail(const char* function, int skip, int times, CUresult error);
// Ends those failures, and returns how many there were.
int cuda_model_heal();
// The calls of that function so far. Also "bytes to host", "bytes to GPU", "bytes between GPUs"
// and "bytes pageable" of the copies, the "handles opened" by IPC, and "bytes pinned", "mappings",
// "modules", "streams" and "events" now.
std::int64_t cuda_model_count(const char* what);
// Where a device on the bus finds that device memory. Null for any other address.
void* cuda_model_peer_address(const void* pointer);
}
