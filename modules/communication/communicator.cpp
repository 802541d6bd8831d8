/// Starting a communicator, and checking the arguments of each collective.
module;
#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "modules/communication/launcher.hpp"
#include "modules/support/text.hpp"
module tenure.communication;

namespace tenure {
namespace {

using detail::CommunicationService;
using detail::Rank;

auto service() {
  static constinit backend::ServiceLookup lookup("communication");
  return lookup.get<CommunicationService>();
}

void require_gpu(const Device& device, const char* operation) {
  require_outside_callback(operation);
  if (backend::Handles::get(device, operation).place().space == Space::cuda) return;
  throw UsageError(text("{}: the host cannot take part; name a GPU", operation));
}

/// Checks the device and the options, and returns the deadline for the start.
CommunicationService::Deadline begin_start(const Device& device,
                                           const CommunicatorOptions& options) {
  constexpr const char* operation = "start a communicator";
  require_gpu(device, operation);
  for (const auto& [name, limit] :
       {std::pair("start_timeout", options.start_timeout), {"timeout", options.timeout}}) {
    if (limit.count() > 0) continue;
    throw UsageError(
        text("{}: {} is {} seconds, but must be positive", operation, name, limit.count()));
  }
  // The limit is capped, so that an infinite one does not overflow the clock.
  const std::chrono::duration<double> longest = std::chrono::years(100);
  return std::chrono::steady_clock::now() +
         std::chrono::ceil<std::chrono::nanoseconds>(std::min(options.start_timeout, longest));
}

}  // namespace

Rank::Rank(Kind kind, Handle&& origin, backend::Device& its_device, int its_index, int ranks)
    : Owner(kind, std::move(origin)), device(its_device), index(its_index), size(ranks) {}
Rank::~Rank() = default;

Communicator Communicator::from_environment(const Device& device, CommunicatorOptions options) {
  return detail::join_launched(device, options, {});
}

Communicator detail::join_launched(const Device& device, const CommunicatorOptions& options,
                                   const std::stop_token& stop) {
  const auto deadline = begin_start(device, options);
  const launch::Job job = launch::this_job();
  const auto library = service();
  library->require_library();  // Fail before waiting for the other ranks.
  Communicator::Id id = job.rank == 0 ? library->create_id() : Communicator::Id();
  if (job.size > 1) launch::share_id(job, id, deadline, stop);
  return Communicator(library->join(device, id, job.rank, job.size, deadline, options));
}

int Communicator::local_rank() { return launch::local_rank(); }

Communicator::Id Communicator::create_id() { return service()->create_id(); }

Communicator Communicator::join(const Device& device, const Id& id, int rank, int size,
                                CommunicatorOptions options) {
  const auto deadline = begin_start(device, options);
  if (rank < 0 || rank >= size || size > launch::most_ranks) {
    throw UsageError(
        text("start a communicator: rank {} of {} is given, but the size must be from "
             "1 to {}, and the rank from 0 to one less",
             rank, size, launch::most_ranks));
  }
  if (id == Id())
    throw UsageError("start a communicator: the id is blank; pass the one from create_id");
  return Communicator(service()->join(device, id, rank, size, deadline, options));
}

Communicator Communicator::borrow(const Device& device, void* native, Handle owner) {
  require_gpu(device, "borrow a communicator");
  if (native == nullptr) throw UsageError("borrow a communicator: the handle is null");
  return Communicator(service()->borrow(device, native, std::move(owner)));
}

int Communicator::rank() const { return static_cast<Rank&>(checked("get a rank")).index; }
int Communicator::size() const { return static_cast<Rank&>(checked("count the ranks")).size; }

Device Communicator::device() const {
  return backend::Handles::wrap(static_cast<Rank&>(checked("get a device")).device);
}

Communicator Communicator::split(std::optional<int> color, int key) const {
  constexpr const char* operation = "split a communicator";
  Rank& rank = static_cast<Rank&>(checked(operation));
  require_outside_callback(operation);
  if (detail::CommunicationGroup::is_open()) {
    throw UsageError(
        "split a communicator: it waits for the other ranks, so it cannot be in a group");
  }
  if (color.value_or(0) < 0) {
    throw UsageError(text(
        "{}: the color is {}; it must not be negative. To stay out of the split, give no color",
        operation, color.value_or(0)));
  }
  return Communicator(rank.split(color, key));
}

void Communicator::abort() const { static_cast<Rank&>(checked("abort a communicator")).abort(); }

namespace {

using detail::Transfer;
using Type = Transfer::Type;

std::size_t bytes_of(const Tensor& tensor) { return tensor.layout().span_bytes(); }

std::byte* lowest_address(const Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data()) + tensor.layout().lowest_byte();
}

/// Whether some order of its axes makes the tensor contiguous.
bool is_dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape()[axis] != 1)
      axes.emplace_back(std::abs(tensor.strides()[axis]), tensor.shape()[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t inner_elements = 1;
  for (const auto [stride, extent] : axes) {
    if (stride != inner_elements) return false;
    inner_elements *= extent;
  }
  return true;
}

/// Checks the arguments of one collective, and then submits it.
class Call {
 public:
  Call(const char* operation, Type type, Owner& rank, const Stream& stream)
      : operation_(operation), rank_(static_cast<detail::Rank&>(rank)), stream_(stream) {
    transfer_.type = type;
    transfer_.rank = &rank_;
    const Place place = backend::Handles::get(stream, operation).device().place();
    if (place != rank_.device.place()) {
      refuse(text("the stream is on {}, but the communicator on {}", to_string(place),
                  to_string(rank_.device.place())));
    }
    rank_.require_working();
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw UsageError(text("{}: {}", operation_, cause));
  }

  [[nodiscard]] bool is_self(int other) const noexcept { return other == rank_.index; }

  void other(const char* role, int rank) {
    if (rank < 0 || rank >= rank_.size) {
      refuse(text("the {} is {}, but the ranks are 0 to {}", role, rank, rank_.size - 1));
    }
    transfer_.other = rank;
  }

  void peer(int rank) {
    other("peer", rank);
    if (is_self(rank) && !detail::CommunicationGroup::is_open()) {
      refuse("the peer is this rank, which would wait for ever; send and receive in one group");
    }
  }

  void reads(const Tensor& from) {
    check("the source", from);
    from_ = &from;
    transfer_.from = lowest_address(from);
  }

  /// If the call has a source, `reads` must come first.
  void writes(const Tensor& to) {
    check("the destination", to);
    if (to.is_read_only()) refuse("the destination is read-only");
    if (from_ != nullptr && to.dtype() != from_->dtype()) {
      refuse(text("the source is {}, but the destination {}", to_string(from_->dtype()),
                  to_string(to.dtype())));
    }
    to_ = &to;
    transfer_.to = lowest_address(to);
  }

  void require_same_shape() const {
    if (to_->shape() == from_->shape()) return;
    refuse(text("the source has shape {}, but the destination {}", to_string(from_->shape()),
                to_string(to_->shape())));
  }

  void require_parts(const Tensor& whole, const Tensor& part) const {
    const Dims& all = whole.shape();
    const Dims& one = part.shape();
    const bool stacked = all.size() == one.size() + 1 && all[0] == rank_.size &&
                         std::equal(one.begin(), one.end(), all.begin() + 1);
    const bool joined = all.size() == one.size() && !all.empty() && all[0] % rank_.size == 0 &&
                        all[0] / rank_.size == one[0] &&
                        std::equal(one.begin() + 1, one.end(), all.begin() + 1);
    if (!stacked && !joined) {
      refuse(text("shape {} is not {} parts of shape {}, on a new first axis or along the first",
                  to_string(all), rank_.size, to_string(one)));
    }
    require_whole_bytes(part.size());
    const std::byte* own_place = lowest_address(whole) + rank_.index * bytes_of(part);
    if (lowest_address(part) != own_place)
      require_apart("the part must be this rank's place in the whole");
  }

  /// Checks that the first axis divides into a part for each rank, and returns a part's size in
  /// bytes.
  [[nodiscard]] std::size_t cut_into_parts(const Tensor& tensor) const {
    if (tensor.rank() == 0 || tensor.shape()[0] % rank_.size != 0) {
      refuse(text("the first axis of shape {} cannot be cut into {} equal parts",
                  to_string(tensor.shape()), rank_.size));
    }
    require_whole_bytes(tensor.size() / rank_.size);
    return bytes_of(tensor) / rank_.size;
  }

  void require_apart(const char* unless) const {
    const auto to = reinterpret_cast<std::uintptr_t>(transfer_.to);
    const auto from = reinterpret_cast<std::uintptr_t>(transfer_.from);
    if (to >= from + bytes_of(*from_) || from >= to + bytes_of(*to_)) return;
    refuse(text("the source and the destination overlap; {}", unless));
  }

  void require_same_or_apart() const {
    require_same_shape();
    if (transfer_.to != transfer_.from)
      require_apart("they must be the same elements, or not overlap at all");
  }

  /// See `Transfer::count` for the meaning of `count`.
  void submit(std::size_t count) {
    transfer_.count = count;
    if (count != 0) detail::submit(stream_, transfer_, to_, from_);
  }

  void submit_reduction(std::int64_t elements, Reduction reduction) {
    if (reduction > Reduction::average) refuse("the reduction is not one of tenure::Reduction");
    transfer_.reduction = reduction;
    transfer_.dtype = reduced_as(from_->dtype(), reduction);
    const int each = from_->dtype().bits / transfer_.dtype.bits;
    for (const Tensor* tensor : {to_, from_}) {
      if (tensor != nullptr &&
          reinterpret_cast<std::uintptr_t>(tensor->data()) % (transfer_.dtype.bits / 8) != 0) {
        refuse("a tensor's address is not a multiple of its elements' size");
      }
    }
    submit(static_cast<std::size_t>(elements * each));
  }

 private:
  void check(const char* role, const Tensor& tensor) const {
    if (!tensor) refuse(text("{} is an empty handle", role));
    if (!is_dense(tensor)) {
      refuse(text("{} is {}, which is not contiguous in any order of axes; use stream.contiguous",
                  role, to_string(tensor)));
    }
    const Place place = tensor.place();
    if (place.space == Space::host ||
        (place.space == Space::cuda && place != rank_.device.place())) {
      refuse(text("{} is on {}, but the communicator on {}; copy it there", role, to_string(place),
                  to_string(rank_.device.place())));
    }
  }

  void require_whole_bytes(std::int64_t elements) const {
    if (elements % 8 * from_->dtype().storage_bits() % 8 == 0) return;
    refuse(text("a part of {} {} elements is not a whole number of bytes", elements,
                to_string(from_->dtype())));
  }

  [[nodiscard]] DType reduced_as(DType given, Reduction reduction) const {
    using namespace dtype;
    constexpr std::array native{float32,
                                bfloat16,
                                float16,
                                float64,
                                int8,
                                uint8,
                                int32,
                                uint32,
                                int64,
                                uint64,
                                DType{.code = DType::Code::float8_e4m3fn, .bits = 8},
                                DType{.code = DType::Code::float8_e5m2, .bits = 8}};
    if (std::ranges::find(native, given) != native.end()) return given;
    if (given == boolean) {
      if (reduction == Reduction::min || reduction == Reduction::max) return uint8;
      refuse("bool can be reduced only by min, which is 'all', and max, which is 'any'");
    }
    if (given == complex64 || given == complex128) {
      if (reduction == Reduction::sum || reduction == Reduction::average) {
        return given == complex64 ? float32 : float64;
      }
      refuse(text("{} can be reduced only by sum and average", to_string(given)));
    }
    refuse(text("NCCL cannot reduce {}; convert it to a float, or an integer of 8, 32 or 64 bits",
                to_string(given)));
  }

  const char* operation_;
  detail::Rank& rank_;
  const Stream& stream_;
  Transfer transfer_;
  const Tensor* to_ = nullptr;
  const Tensor* from_ = nullptr;
};

}  // namespace

void Communicator::all_reduce(const Stream& stream, const Tensor& to, const Tensor& from,
                              Reduction reduction) const {
  Call call("all_reduce", Type::all_reduce, checked("all_reduce"), stream);
  call.reads(from);
  call.writes(to);
  call.require_same_or_apart();
  call.submit_reduction(from.size(), reduction);
}

void Communicator::reduce(const Stream& stream, const Tensor& to, const Tensor& from, int root,
                          Reduction reduction) const {
  Call call("reduce", Type::reduce, checked("reduce"), stream);
  call.other("root", root);
  call.reads(from);
  if (call.is_self(root)) {
    call.writes(to);
    call.require_same_or_apart();
  }
  call.submit_reduction(from.size(), reduction);
}

void Communicator::broadcast(const Stream& stream, const Tensor& tensor, int root) const {
  Call call("broadcast", Type::broadcast, checked("broadcast"), stream);
  call.other("root", root);
  call.is_self(root) ? call.reads(tensor) : call.writes(tensor);
  call.submit(bytes_of(tensor));
}

void Communicator::all_gather(const Stream& stream, const Tensor& whole, const Tensor& part) const {
  Call call("all_gather", Type::all_gather, checked("all_gather"), stream);
  call.reads(part);
  call.writes(whole);
  call.require_parts(whole, part);
  call.submit(bytes_of(part));
}

void Communicator::reduce_scatter(const Stream& stream, const Tensor& part, const Tensor& whole,
                                  Reduction reduction) const {
  Call call("reduce_scatter", Type::reduce_scatter, checked("reduce_scatter"), stream);
  call.reads(whole);
  call.writes(part);
  call.require_parts(whole, part);
  call.submit_reduction(part.size(), reduction);
}

void Communicator::all_to_all(const Stream& stream, const Tensor& to, const Tensor& from) const {
  Call call("all_to_all", Type::all_to_all, checked("all_to_all"), stream);
  call.reads(from);
  call.writes(to);
  call.require_same_shape();
  call.require_apart("use separate memory for the destination");
  call.submit(call.cut_into_parts(from));
}

void Communicator::send(const Stream& stream, const Tensor& from, int peer) const {
  Call call("send", Type::send, checked("send"), stream);
  call.peer(peer);
  call.reads(from);
  call.submit(bytes_of(from));
}

void Communicator::receive(const Stream& stream, const Tensor& to, int peer) const {
  Call call("receive", Type::receive, checked("receive"), stream);
  call.peer(peer);
  call.writes(to);
  call.submit(bytes_of(to));
}

}  // namespace tenure
