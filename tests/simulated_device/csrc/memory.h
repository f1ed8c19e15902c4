// The allocators of device memory and of pinned host memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <set>

#include "timeline.h"

namespace sim {

constexpr size_t kAlignment = 512;

inline size_t round_up(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// As in CUDA, a freed block goes at once to the next request on the stream that allocated it. It
// keeps its history, so reuse while another stream may still read it is a race.
class DeviceMemory final : public c10::DeviceAllocator {
 public:
  static DeviceMemory& get() {
    static auto* instance = new DeviceMemory;
    return *instance;
  }

  c10::DataPtr allocate(size_t requested) override {
    Lock lock;
    TORCH_CHECK(current_device < settings.devices, "sim error: invalid device ordinal ",
                int(current_device));
    c10::Device device(kSim, current_device);
    if (requested == 0) return {nullptr, device};

    int64_t size = round_up(requested);
    Usage& usage = usage_[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, usage.allocated + size <= settings.memory,
                     "sim out of memory. Tried to allocate ", size, " bytes with ", usage.allocated,
                     " of ", settings.memory, " in use.");
    void* data = take_block(size);
    usage.allocated += size;
    usage.peak = std::max(usage.peak, usage.allocated);
    return {data, data, [](void* freed) { get().release(freed); }, device};
  }

  // The history of the block that starts at `data`, or null for an empty tensor.
  History* history(const void* data) {
    auto found = blocks_.find(data);
    return found == blocks_.end() ? nullptr : &found->second.history;
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock;
    if (data) blocks_.at(data.get()).recorded.insert(lane_of(stream));
  }

  void emptyCache(c10::MempoolId_t = {}) override {
    Lock lock;
    for (auto& [key, data] : cache_) {
      const Block& block = blocks_.at(data);
      usage_[block.device].reserved -= block.size;
      blocks_.erase(data);
      std::free(data);
    }
    cache_.clear();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Lock lock;
    const Usage& usage = usage_[resolve(index)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = usage.allocated;
    stats.allocated_bytes[0].peak = usage.peak;
    stats.reserved_bytes[0].current = usage.reserved;
    stats.num_device_alloc = usage.blocks_made;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    Lock lock;
    Usage& usage = usage_[resolve(index)];
    usage.peak = usage.allocated;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Lock lock;
    TORCH_CHECK_NOT_IMPLEMENTED(settings.streams, "This sim device does not report its memory.");
    int64_t unreserved = settings.memory - usage_[resolve(index)].reserved;
    return {std::max<int64_t>(unreserved, 0), settings.memory};
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

 private:
  struct Block {
    int64_t size;
    c10::DeviceIndex device;
    Lane owner;
    History history;
    std::set<Lane> recorded;
  };
  struct Usage {
    int64_t allocated = 0, peak = 0, reserved = 0, blocks_made = 0;
  };

  void* take_block(int64_t size) {
    Lane lane = lane_of(current_stream(current_device));
    // The block freed last is reused first, as it is the likeliest to show a race.
    auto [first, last] = cache_.equal_range({lane, size});
    if (first != last) return cache_.extract(std::prev(last)).mapped();

    Usage& usage = usage_[current_device];
    if (usage.reserved + size > settings.memory) emptyCache();
    void* data = std::aligned_alloc(kAlignment, size);
    TORCH_CHECK(data, "The host has no memory left for the sim device.");
    blocks_[data] = Block{size, current_device, lane};
    usage.reserved += size;
    usage.blocks_made++;
    return data;
  }

  void release(void* data) {
    Lock lock;
    Block& block = blocks_.at(data);
    // A real allocator holds the block back until the recorded streams are done with it.
    block.recorded.erase(block.owner);
    for (Lane lane : block.recorded) block.history.read[lane] = block.history.written[lane] = 0;
    block.recorded.clear();
    usage_[block.device].allocated -= block.size;
    cache_.insert({{block.owner, block.size}, data});
  }

  std::map<const void*, Block> blocks_;
  std::multimap<std::pair<Lane, int64_t>, void*> cache_;
  std::array<Usage, kMaxDevices> usage_;
};

class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& get() {
    static auto* instance = new PinnedMemory;
    return *instance;
  }

  c10::DataPtr allocate(size_t requested) override {
    Lock lock;
    TORCH_CHECK_NOT_IMPLEMENTED(settings.streams, "This sim device cannot pin memory.");
    size_t size = round_up(std::max<size_t>(requested, 1));
    void* data = std::aligned_alloc(kAlignment, size);
    TORCH_CHECK(data, "The host has no memory left to pin.");
    sizes_[address(data)] = size;
    return {data, data, [](void* freed) { get().release(freed); }, c10::kCPU};
  }

  // True inside a block too, where a tensor made from a NumPy view starts.
  bool contains(const void* data) const {
    Lock lock;
    auto after = sizes_.upper_bound(address(data));
    if (after == sizes_.begin()) return false;
    auto [start, size] = *std::prev(after);
    return address(data) < start + size;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

 private:
  static uintptr_t address(const void* data) { return reinterpret_cast<uintptr_t>(data); }

  void release(void* data) {
    Lock lock;
    sizes_.erase(address(data));
    std::free(data);
  }

  std::map<uintptr_t, size_t> sizes_;
};

}  // namespace sim
