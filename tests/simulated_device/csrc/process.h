// What every part shares: the settings, the lock, and each thread's current device and streams.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <array>

// Declared here so that the build needs no Python headers.
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
}

namespace sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 2;
constexpr int kPooledStreams = 32;  // As in CUDA, new streams come from a pool and repeat.
constexpr int kStreamsPerDevice = 1 + kPooledStreams;

// Python sets these when it registers the device. See `configured` for their meaning.
struct Settings {
  int64_t devices, memory;
  bool float64, streams, keeps_parameters, max_keeps_nan;
};
inline Settings settings;

// The GIL guards all shared state. A mutex would deadlock with it, because counting a tensor's
// references may take the GIL. It is also safe across a fork.
class Lock {
 public:
  Lock() : state_(Py_IsInitialized() ? PyGILState_Ensure() : kNotHeld) {}
  Lock(const Lock&) = delete;
  ~Lock() {
    if (state_ != kNotHeld) PyGILState_Release(state_);
  }

 private:
  static constexpr int kNotHeld = -1;
  int state_;
};

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kMaxDevices> current_stream_ids{};

// A negative index stands for the current device.
inline c10::DeviceIndex resolve(c10::DeviceIndex index) {
  TORCH_CHECK(index < kMaxDevices, "sim error: invalid device ordinal ", int(index));
  return index < 0 ? current_device : index;
}

inline c10::Stream make_stream(c10::DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kSim, resolve(index)), id);
}

inline c10::Stream current_stream(c10::DeviceIndex index) {
  return make_stream(index, current_stream_ids[resolve(index)]);
}

}  // namespace sim
