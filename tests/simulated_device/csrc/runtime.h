// The interfaces through which torch reaches devices, streams and events.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "tensors.h"

namespace sim {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedMemory::get(); }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::get().contains(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolve(index));
  }
};

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }

  // Autograd starts a thread for each device, once, so it is told of all that there can be.
  // torch.accelerator asks the Python module, and the allocator refuses the devices beyond that.
  c10::DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }

  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override { current_device = resolve(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, std::exchange(current_device, resolve(device.index()))};
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Lock lock;
    timeline.synchronize_device(index);
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(device.index(), 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    Lock lock;
    TORCH_CHECK_NOT_IMPLEMENTED(settings.streams, "This sim device cannot make a new stream.");
    static int64_t streams_made = 0;
    return make_stream(device.index(), 1 + streams_made++ % kPooledStreams);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::DeviceIndex index = resolve(stream.device_index());
    return make_stream(index, std::exchange(current_stream_ids[index], stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Lock lock;
    timeline.synchronize_stream(lane_of(stream));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    DeviceMemory::get().recordStream(data, stream);
  }

  // An event is a copy of its stream's clock, or null until it is recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Lock lock;
    delete static_cast<Clock*>(*event);
    *event = new Clock(timeline.clock(lane_of(stream)));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    Lock lock;
    if (event) timeline.stream_waits_for(lane_of(stream), *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    Lock lock;
    if (event) timeline.host_waits_for(*static_cast<Clock*>(event));
  }

  // Work finishes as soon as the host asks about it, so that a polling loop ends.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  bool queryStream(const c10::Stream& stream) const override {
    Lock lock;
    timeline.host_waits_for(timeline.clock(lane_of(stream)));
    return true;
  }
};

}  // namespace sim
