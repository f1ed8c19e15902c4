// Which work is known to have finished, as seen from each stream and from the host.
//
// All work runs at once. Vector clocks record what a real device would have been bound to order,
// so a missing wait fails on every run, with no threads and no sleeps.
#pragma once

#include <algorithm>
#include <functional>
#include <list>

#include "process.h"

namespace sim {

// The streams of all devices, numbered in one sequence.
using Lane = int;
constexpr Lane kLanes = kMaxDevices * kStreamsPerDevice;

inline Lane lane_of(c10::Stream stream) {
  return stream.device_index() * kStreamsPerDevice + stream.id();
}

inline std::string describe(Lane lane) {
  return c10::str("stream ", lane % kStreamsPerDevice, " of sim:", lane / kStreamsPerDevice);
}

// For each lane, a count of its operations.
using Clock = std::array<int64_t, kLanes>;

inline void merge(Clock& into, const Clock& other) {
  for (Lane lane = 0; lane < kLanes; lane++) into[lane] = std::max(into[lane], other[lane]);
}

enum class Access { Read, Write };

// When each lane last used a piece of memory.
struct History {
  Clock read{}, written{};
};

class Timeline {
 public:
  const Clock& clock(Lane lane) const { return lanes_[lane]; }
  int64_t host_waits() const { return host_waits_; }

  // Queues an access on `lane`, and raises if it conflicts with one that nothing orders before it.
  void access(History& history, Lane lane, Access access) {
    Clock& now = lanes_[lane];
    merge(now, host_);
    bool writes = access == Access::Write;
    for (Lane other = 0; other < kLanes; other++) {
      TORCH_CHECK(history.written[other] <= now[other], "RACE: ", describe(lane),
                  writes ? " writes" : " reads", " memory that ", describe(other),
                  " may still be writing");
      TORCH_CHECK(!writes || history.read[other] <= now[other], "RACE: ", describe(lane),
                  " writes memory that ", describe(other), " may still be reading");
    }
    (writes ? history.written : history.read)[lane] = ++now[lane];
  }

  // Calls `finish` once the host has waited for all that is now queued on `lane`.
  void on_completion(Lane lane, std::function<void()> finish) {
    pending_.push_back({lane, lanes_[lane][lane], std::move(finish)});
  }

  void stream_waits_for(Lane lane, const Clock& event) { merge(lanes_[lane], event); }

  void host_waits_for(const Clock& event) {
    merge(host_, event);
    // Taken off the list first: a callback can drop a tensor, which lets other threads run.
    std::list<Pending> completed;
    for (auto next = pending_.begin(); next != pending_.end();) {
      auto work = next++;
      if (work->time <= host_[work->lane]) completed.splice(completed.end(), pending_, work);
    }
    for (Pending& work : completed) work.finish();
  }

  void synchronize_stream(Lane lane) {
    host_waits_++;
    host_waits_for(lanes_[lane]);
  }

  void synchronize_device(c10::DeviceIndex index) {
    host_waits_++;
    Clock all{};
    for (int id = 0; id < kStreamsPerDevice; id++) {
      merge(all, clock(lane_of(make_stream(index, id))));
    }
    host_waits_for(all);
  }

 private:
  struct Pending {
    Lane lane;
    int64_t time;
    std::function<void()> finish;
  };

  std::array<Clock, kLanes> lanes_{};
  Clock host_{};
  std::list<Pending> pending_;
  int64_t host_waits_ = 0;
};

// Never destroyed, like the allocators, because tensors can outlive static objects.
inline Timeline& timeline = *new Timeline;

}  // namespace sim
