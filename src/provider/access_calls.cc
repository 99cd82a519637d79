// Brings the calls of fi_rma(3) and fi_atomic(3) into one form each.
#include "provider/atomics.h"
#include "provider/endpoint.h"

namespace towline::provider {
namespace {

void* Writable(const void* buffer) { return const_cast<void*>(buffer); }  // NOLINT(*-const-cast)

// `Direction` is FI_READ or FI_WRITE.
template <std::uint64_t Direction>
struct RmaCalls {
  static ssize_t InFull(fid_ep* ep, const fi_msg_rma* message, std::uint64_t flags) {
    return Entry<&RdmEndpoint::Transfer>::Call(ep, *message,
                                               Direction | (flags & ~(FI_READ | FI_WRITE)));
  }
  // The range is as long as the buffers.
  static ssize_t Start(fid_ep* ep, const BufferList<iovec>& list, fi_addr_t peer,
                       std::uint64_t address, std::uint64_t key, void* context, std::uint64_t flags,
                       std::uint64_t data = 0) {
    const fi_rma_iov range{address, SIZE_MAX, key};
    const fi_msg_rma message{list.buffers, list.descriptors, list.count, peer, &range, 1, context,
                             data};
    return InFull(ep, &message, flags);
  }

  static ssize_t List(fid_ep* ep, const iovec* pieces, void** descriptors, std::size_t count,
                      fi_addr_t peer, std::uint64_t address, std::uint64_t key, void* context) {
    return Start(ep, {pieces, descriptors, count}, peer, address, key, context, kPlainCall);
  }
  template <typename Buffer>
  static ssize_t One(fid_ep* ep, Buffer* buffer, std::size_t size, void* descriptor, fi_addr_t peer,
                     std::uint64_t address, std::uint64_t key, void* context) {
    const iovec one{Writable(buffer), size};
    return List(ep, &one, &descriptor, 1, peer, address, key, context);
  }
};

using Reads = RmaCalls<FI_READ>;
using Writes = RmaCalls<FI_WRITE>;

ssize_t WriteData(fid_ep* ep, const void* buffer, std::size_t size, void* descriptor,
                  std::uint64_t data, fi_addr_t peer, std::uint64_t address, std::uint64_t key,
                  void* context) {
  const iovec one{Writable(buffer), size};
  return Writes::Start(ep, {&one, &descriptor, 1}, peer, address, key, context,
                       kPlainCall | FI_REMOTE_CQ_DATA, data);
}

ssize_t InjectWrite(fid_ep* ep, const void* buffer, std::size_t size, fi_addr_t peer,
                    std::uint64_t address, std::uint64_t key) {
  const iovec one{Writable(buffer), size};
  return Writes::Start(ep, {&one, nullptr, 1}, peer, address, key, nullptr, kInjectCall);
}

ssize_t InjectWriteData(fid_ep* ep, const void* buffer, std::size_t size, std::uint64_t data,
                        fi_addr_t peer, std::uint64_t address, std::uint64_t key) {
  const iovec one{Writable(buffer), size};
  return Writes::Start(ep, {&one, nullptr, 1}, peer, address, key, nullptr,
                       kInjectCall | FI_REMOTE_CQ_DATA, data);
}

constexpr auto kStart = Entry<&RdmEndpoint::Atomic>::Call<fid_ep>;

// The parameters with which all atomic calls but those of a message end.
struct AtomicTarget {
  fi_addr_t peer;
  std::uint64_t address;
  std::uint64_t key;
  fi_datatype datatype;
  fi_op op;
  void* context = nullptr;
};

ssize_t StartAtomic(fid_ep* ep, AccessKind kind, const AtomicTarget& to,
                    const BufferList<fi_ioc>& operands, const BufferList<fi_ioc>& compares = {},
                    const BufferList<fi_ioc>& results = {}, std::uint64_t flags = kPlainCall) {
  const fi_rma_ioc range{to.address, SIZE_MAX, to.key};
  const fi_msg_atomic message{operands.buffers, operands.descriptors,
                              operands.count,   to.peer,
                              &range,           1,
                              to.datatype,      to.op,
                              to.context};
  return kStart(ep, {kind, message, compares, results}, flags);
}

template <std::uint64_t Flags>
int IsValid(fid_ep*, fi_datatype datatype, fi_op op, std::size_t* count) {
  fi_atomic_attr attributes{};
  const int error = QueryAtomic(datatype, op, &attributes, Flags);
  if (error == 0 && count != nullptr) *count = attributes.count;
  return error;
}

}  // namespace

fi_ops_rma* RmaTable() {
  static constinit fi_ops_rma table = {.size = sizeof table,
                                       .read = Reads::One,
                                       .readv = Reads::List,
                                       .readmsg = Reads::InFull,
                                       .write = Writes::One,
                                       .writev = Writes::List,
                                       .writemsg = Writes::InFull,
                                       .inject = InjectWrite,
                                       .writedata = WriteData,
                                       .injectdata = InjectWriteData};
  return &table;
}

fi_ops_atomic* AtomicTable() {
  using enum AccessKind;
  using std::size_t;
  static constinit fi_ops_atomic table = {
      .size = sizeof table,
      .write =
          [](fid_ep* ep, const void* operands, size_t count, void* descriptor, auto... to) {
            const fi_ioc one{Writable(operands), count};
            return StartAtomic(ep, kAtomic, {to...}, {&one, &descriptor, 1});
          },
      .writev =
          [](fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, auto... to) {
            return StartAtomic(ep, kAtomic, {to...}, {operands, descriptors, count});
          },
      .writemsg = [](fid_ep* ep, const fi_msg_atomic* message,
                     std::uint64_t flags) { return kStart(ep, {kAtomic, *message}, flags); },
      .inject =
          [](fid_ep* ep, const void* operands, size_t count, auto... to) {
            const fi_ioc one{Writable(operands), count};
            return StartAtomic(ep, kAtomic, {to...}, {&one, nullptr, 1}, {}, {}, kInjectCall);
          },
      .readwrite =
          [](fid_ep* ep, const void* operands, size_t count, void* descriptor, void* results,
             void* result_descriptor, auto... to) {
            const fi_ioc operand{Writable(operands), count};
            const fi_ioc result{results, count};
            return StartAtomic(ep, kFetch, {to...}, {&operand, &descriptor, 1}, {},
                               {&result, &result_descriptor, 1});
          },
      .readwritev =
          [](fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count, fi_ioc* results,
             void** result_descriptors, size_t result_count, auto... to) {
            return StartAtomic(ep, kFetch, {to...}, {operands, descriptors, count}, {},
                               {results, result_descriptors, result_count});
          },
      .readwritemsg =
          [](fid_ep* ep, const fi_msg_atomic* message, fi_ioc* results, void** descriptors,
             size_t count, std::uint64_t flags) {
            return kStart(ep, {kFetch, *message, {}, {results, descriptors, count}}, flags);
          },
      .compwrite =
          [](fid_ep* ep, const void* operands, size_t count, void* descriptor, const void* compares,
             void* compare_descriptor, void* results, void* result_descriptor, auto... to) {
            const fi_ioc operand{Writable(operands), count};
            const fi_ioc compare{Writable(compares), count};
            const fi_ioc result{results, count};
            return StartAtomic(ep, kCompare, {to...}, {&operand, &descriptor, 1},
                               {&compare, &compare_descriptor, 1},
                               {&result, &result_descriptor, 1});
          },
      .compwritev =
          [](fid_ep* ep, const fi_ioc* operands, void** descriptors, size_t count,
             const fi_ioc* compares, void** compare_descriptors, size_t compare_count,
             fi_ioc* results, void** result_descriptors, size_t result_count, auto... to) {
            return StartAtomic(ep, kCompare, {to...}, {operands, descriptors, count},
                               {compares, compare_descriptors, compare_count},
                               {results, result_descriptors, result_count});
          },
      .compwritemsg =
          [](fid_ep* ep, const fi_msg_atomic* message, const fi_ioc* compares,
             void** compare_descriptors, size_t compare_count, fi_ioc* results,
             void** result_descriptors, size_t result_count, std::uint64_t flags) {
            return kStart(ep,
                          {kCompare,
                           *message,
                           {compares, compare_descriptors, compare_count},
                           {results, result_descriptors, result_count}},
                          flags);
          },
      .writevalid = IsValid<0>,
      .readwritevalid = IsValid<FI_FETCH_ATOMIC>,
      .compwritevalid = IsValid<FI_COMPARE_ATOMIC>};
  return &table;
}

}  // namespace towline::provider
