// Making, resizing and copying device tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace sim {

using at::Tensor;

// Set while a kernel moves its operands to the CPU and back. A real device makes no such copies.
inline thread_local bool inside_kernel = false;

inline Lane current_lane(c10::Device device) { return lane_of(current_stream(device.index())); }

// The same memory as a CPU tensor, which does not keep it alive.
inline Tensor host_view(const Tensor& tensor) {
  Tensor view = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                              tensor.options().device(at::kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

inline void record_access(const Tensor& tensor, Access access) {
  if (tensor.is_cpu()) return;
  if (History* history = DeviceMemory::get().history(tensor.storage().data())) {
    timeline.access(*history, current_lane(tensor.device()), access);
  }
}

inline Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<at::Device> device, std::optional<bool> pin_memory) {
  at::ScalarType type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(settings.float64 || (type != at::kDouble && type != at::kComplexDouble),
                   "Cannot convert a sim Tensor to float64 dtype as this sim device doesn't "
                   "support float64. Please use float32 instead.");
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &DeviceMemory::get(), keys, type);
}

inline Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout> layout, std::optional<at::Device> device,
                    std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  at::TensorBase shaped = at::detail::empty_meta(size, at::kByte, format);
  return sim::empty_strided(size, shaped.strides(), dtype, layout, device, pin_memory);
}

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  Lock lock;
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = DeviceMemory::get().allocate(bytes);
  size_t kept = std::min(bytes, storage.nbytes());
  if (kept > 0) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

inline void grow_storage_to_fit(const Tensor& tensor) {
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef size,
                            std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset,
                           at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor snapshot(const Tensor& tensor) {
  return host_view(tensor).clone(at::MemoryFormat::Contiguous);
}

// The callbacks below hold the pinned storage, as CUDA's host allocator does until a copy ends.

inline void start_upload(const Tensor& source, const Tensor& target) {
  host_view(target).copy_(host_view(source));
  auto check = [storage = source.storage(), view = host_view(source), sent = snapshot(source)] {
    TORCH_CHECK(std::memcmp(snapshot(view).data_ptr(), sent.data_ptr(), sent.nbytes()) == 0,
                "RACE: a pinned buffer changed during its upload");
  };
  timeline.on_completion(current_lane(target.device()), check);
}

inline void start_download(const Tensor& source, const Tensor& target) {
  constexpr int kJunk = 77;
  host_view(target).fill_(kJunk);
  auto deliver = [storage = target.storage(), view = host_view(target), sent = snapshot(source)] {
    host_view(view).copy_(sent);  // A fresh view, as inference mode may have changed since.
  };
  timeline.on_completion(current_lane(source.device()), deliver);
}

// As in CUDA, a copy between two devices makes their current streams wait for each other.
inline void join_streams(c10::Device first, c10::Device second) {
  timeline.stream_waits_for(current_lane(first), timeline.clock(current_lane(second)));
  timeline.stream_waits_for(current_lane(second), timeline.clock(current_lane(first)));
}

inline Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  Lock lock;
  bool uploads = source.is_cpu(), downloads = target.is_cpu();
  bool between_devices = !uploads && !downloads && source.device() != target.device();

  if (between_devices) join_streams(source.device(), target.device());
  record_access(source, Access::Read);
  record_access(target, Access::Write);
  if (between_devices) join_streams(source.device(), target.device());

  if ((uploads || downloads) && !inside_kernel) {
    const Tensor& on_host = uploads ? source : target;
    const Tensor& on_device = uploads ? target : source;
    if (non_blocking && PinnedMemory::get().contains(on_host.storage().data())) {
      uploads ? start_upload(source, target) : start_download(source, target);
      return target;
    }
    // A driver stages a pageable upload and returns, but has to wait for a pageable download.
    if (downloads || !non_blocking) timeline.synchronize_stream(current_lane(on_device.device()));
  }
  host_view(target).copy_(host_view(source));
  return target;
}

inline Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  if (target.is_cpu()) return target.resize_(source.sizes()).copy_(source);
  return copy(source, resize(target, source.sizes(), std::nullopt), /*non_blocking=*/false);
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  DeviceMemory::get().recordStream(tensor.storage().data_ptr(), stream);
}

// Module.to keeps a Parameter, and swaps its data, only where this is true.
inline bool can_swap_data(const Tensor& tensor, const Tensor& other) {
  auto is_ordinary = [](const Tensor& t) {
    return t.layout() == at::kStrided && (t.is_cpu() || t.is_privateuseone());
  };
  return is_ordinary(tensor) && is_ordinary(other) &&
         (settings.keeps_parameters || tensor.is_cpu() == other.is_cpu());
}

}  // namespace sim
